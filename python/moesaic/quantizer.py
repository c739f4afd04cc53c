"""Makes each quantised format from plain weights, by rounding to nearest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from moesaic.quantized import Element, QuantizedWeight, chunks, pack_nibbles


@dataclass(frozen=True)
class _Recipe:
    element: Element
    block_rows: int | None  # None is the whole axis
    block_columns: int | None
    scale_dtype: torch.dtype | None = torch.float32  # None is the weights' own, if that has 16 bits
    global_scale: bool = False


_RECIPES = {
    "fp8_block": _Recipe("fp8", 128, 128),
    "fp8_block_ue8m0": _Recipe("fp8", 128, 128, torch.float8_e8m0fnu),
    "fp8": _Recipe("fp8", 1, None),
    "fp8_tensor": _Recipe("fp8", None, None),
    "mxfp4": _Recipe("fp4", 1, 32, torch.float8_e8m0fnu),
    "nvfp4": _Recipe("fp4", 1, 16, torch.float8_e4m3fn, global_scale=True),
    "int4": _Recipe("int4", 1, 32, None),
    "int4_g32": _Recipe("int4", 1, 32, None),
    "int8": _Recipe("int8", 1, None),
}
FORMATS = tuple(_RECIPES)

_E4M3_MAX = 448.0


def _encode_e2m1(values: Tensor) -> Tensor:
    # The codes count in halves up to 2, in ones up to 4, and then in twos.
    magnitudes = values.abs()
    codes = (2 * magnitudes).round_().minimum(magnitudes.round().add_(2)).minimum((magnitudes / 2).round_().add_(4))
    return pack_nibbles(codes.clamp_(max=7).to(torch.uint8) | values.signbit().to(torch.uint8) << 3)


@dataclass(frozen=True)
class _Encoder:
    dtype: torch.dtype
    per_byte: int
    reach: float  # what a block's largest magnitude is scaled to
    encode: Callable[[Tensor], Tensor]  # may overwrite its argument


_ENCODERS: dict[Element, _Encoder] = {
    "fp8": _Encoder(torch.float8_e4m3fn, 1, _E4M3_MAX, lambda v: v.clamp_(-_E4M3_MAX, _E4M3_MAX)),
    "int8": _Encoder(torch.int8, 1, 127.5, lambda v: v.round_().clamp_(-128, 127)),
    "fp4": _Encoder(torch.uint8, 2, 6.0, _encode_e2m1),
    "int4": _Encoder(torch.uint8, 2, 7.5, lambda v: pack_nibbles(v.round_().clamp_(-8, 7).add_(8).to(torch.uint8))),
}


@torch.no_grad()
def quantize(
    w: Tensor,
    format: str,
    *,
    parts: int = 1,
    group_size: int | None = None,
    symmetric: bool = True,
) -> QuantizedWeight:
    """Quantises weights [E, N, K] on their own device, in blocks that start at row 0 and column 0.

    Args:
        w: float32, bfloat16 or float16, with the inputs on the last axis.
        format: "fp8_block", "fp8_block_ue8m0", "fp8" (a scale for each row), "fp8_tensor", "mxfp4",
            "nvfp4", "int4" (groups of 32) or "int8" (a scale for each row).
        parts: 2 quantises the gate half and the up half separately, as checkpoints do.
        group_size: for "int4" and "int8", the number of inputs that share a scale.
        symmetric: False gives "int4" and "int8" zero points.

    A block that holds a NaN or an infinity gets a scale that is not finite.
    """
    recipe = _check(w, format, parts, group_size, symmetric)
    encoder = _ENCODERS[recipe.element]
    matrices = w.unflatten(1, (parts, w.shape[1] // parts))
    experts, _, rows, columns = matrices.shape
    block_rows = recipe.block_rows or rows
    block_columns = min(group_size, columns) if group_size else recipe.block_columns or columns
    grid = (experts, parts, -(-rows // block_rows), -(-columns // block_columns))

    data = w.new_empty((experts, parts, rows, columns // encoder.per_byte), dtype=encoder.dtype)
    scales = w.new_empty(grid, dtype=recipe.scale_dtype or (w.dtype if w.itemsize == 2 else torch.bfloat16))
    zeros = None if symmetric else w.new_empty(grid, dtype=torch.int8)
    global_scales = None
    if recipe.global_scale:
        largest = torch.maximum(matrices.amax((2, 3)), -matrices.amin((2, 3))).float()
        global_scales = _round_scales(largest / (encoder.reach * _E4M3_MAX), torch.float32)

    for some in chunks(experts, parts * rows * columns):
        for band in chunks(grid[2], (some.stop - some.start) * parts * block_rows * columns):
            band_rows = slice(band.start * block_rows, min(band.stop * block_rows, rows))
            blocks = _as_blocks(matrices[some, :, band_rows], block_rows, block_columns)
            outer = 1.0 if global_scales is None else global_scales[some, :, None, None]
            low = blocks.amin((3, 5)).clamp_(max=0)
            high = blocks.amax((3, 5)).clamp_(min=0)
            extent = torch.maximum(high, -low) if symmetric else high / 2 - low / 2
            block_scales = _round_scales(extent / encoder.reach / outer, scales.dtype)
            scales[some, :, band] = block_scales
            steps = block_scales.float() * outer
            blocks /= steps[..., None, :, None]
            if zeros is not None:
                lowest_code = -encoder.reach - 0.5
                zero_points = (lowest_code - low / steps).round_().clamp_(lowest_code, -lowest_code - 1)
                zeros[some, :, band] = zero_points
                blocks += zero_points[..., None, :, None]
            values = blocks.flatten(4).flatten(2, 3)[..., : band_rows.stop - band_rows.start, :columns]
            data[some, :, band_rows] = encoder.encode(values)

    # With the parts as experts of their own, merging decides whether they need to stay apart.
    return QuantizedWeight(
        data.flatten(0, 1),
        recipe.element,
        scales.flatten(0, 1),
        None if zeros is None else zeros.flatten(0, 1),
        None if global_scales is None else global_scales.reshape(-1, 1),
        block_rows=block_rows,
        block_columns=block_columns,
    ).merge_experts(parts)


def _check(w: Tensor, name: str, parts: int, group_size: int | None, symmetric: bool) -> _Recipe:
    def refuse(message: str) -> NoReturn:
        raise ValueError(f"moesaic.quantize: {message}")

    if not isinstance(w, Tensor):
        raise TypeError(f"moesaic.quantize: w is a {type(w).__name__}, expected a tensor.")
    if name not in _RECIPES:
        refuse(f"format is {name!r}, expected one of {', '.join(FORMATS)}.")
    recipe = _RECIPES[name]
    if w.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        refuse(f"w has dtype {w.dtype}, expected float32, bfloat16 or float16.")
    if w.ndim != 3 or 0 in w.shape[1:]:
        refuse(f"w has shape {list(w.shape)}, expected [E, N, K] with N and K above 0.")
    if w.shape[2] % _ENCODERS[recipe.element].per_byte != 0:
        refuse(f"w has {w.shape[2]} columns, but {name} packs two to a byte and needs an even number.")
    if parts < 1 or w.shape[1] % parts != 0:
        refuse(f"parts is {parts}, expected a divisor of the {w.shape[1]} rows of w.")
    if (group_size is not None or not symmetric) and not recipe.element.startswith("int"):
        refuse(f"group_size and symmetric are options of int4 and int8, not of {name}.")
    if group_size is not None and group_size < 1:
        refuse(f"group_size is {group_size}, expected at least 1.")
    return recipe


def _as_blocks(matrices: Tensor, block_rows: int, block_columns: int) -> Tensor:
    """A float32 copy, padded with zeros: [..., row blocks, block_rows, column blocks, block_columns]."""
    rows, columns = matrices.shape[-2:]
    padded = matrices.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if rows % block_rows != 0 or columns % block_columns != 0:
        padded = torch.nn.functional.pad(padded, (0, -columns % block_columns, 0, -rows % block_rows))
    return padded.unflatten(-1, (-1, block_columns)).unflatten(-3, (-1, block_rows))


def _round_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Positive scales in `dtype`. Powers of two are rounded up, so that no element is clipped."""
    scales = torch.where(scales == 0, 1.0, scales).clamp_(min=torch.finfo(torch.float32).tiny)
    if dtype == torch.float8_e8m0fnu:
        mantissa_bits = 2**23 - 1
        exponents = (scales.view(torch.int32) + mantissa_bits) >> 23
        return torch.where(scales.isfinite(), exponents, 255).to(torch.uint8).view(dtype)
    if dtype == torch.float32:
        return scales
    # Rounding to nearest is what other quantisers do, but among subnormals it can lose a third of a scale.
    limits = torch.finfo(dtype)
    least = limits.tiny * limits.eps
    return torch.where(scales < limits.tiny, (scales / least).ceil_() * least, scales).to(dtype)
