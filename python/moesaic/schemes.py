"""Chooses the `QuantizedWeight` constructor that a checkpoint's quantization_config and tensor names call for."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moesaic.quantized import QuantizedWeight

Config = dict[str, Any]

# These say how the producer quantised activations, and do not change what the weights stand for.
_ACTIVATION_FIELDS = {"input_scale", "input_global_scale", "input_zero_point", "activation_scale"}


class _Fields:
    """The tensors of one projection by the ends of their names. One that nobody takes is an error."""

    def __init__(self, name: str, tensors: dict[str, Tensor], fused: bool) -> None:
        self.name = name
        self.left = {field: tensor for field, tensor in tensors.items() if field not in _ACTIVATION_FIELDS}
        self.fused = fused

    def optional(self, *names: str) -> Tensor | None:
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def take(self, *names: str) -> Tensor:
        tensor = self.optional(*names)
        if tensor is None:
            raise ValueError(f"the tensor {self.name}.{names[0]} is missing.")
        return tensor


def wrap_projection(name: str, tensors: dict[str, Tensor], config: Config, fused: bool) -> Tensor | QuantizedWeight:
    """`tensors` have the experts on their first axis; `fused` says that they hold both gate and up."""
    fields = _Fields(name, tensors, fused)
    method = config.get("quant_method")
    weight = fields.left.get("weight")
    result: Tensor | QuantizedWeight
    if len(fields.left) == 1 and weight is not None and weight.is_floating_point() and weight.itemsize > 1:
        if weight.ndim != 3:
            raise ValueError(f"an expert's weight has shape {list(weight.shape[1:])}, expected a matrix.")
        result = fields.take("weight")
    elif "blocks" in fields.left or method == "mxfp4":
        result = QuantizedWeight.from_mxfp4(fields.take("blocks"), fields.take("scales"))
    elif method is None:
        found = ", ".join(f"{field} ({tensor.dtype})" for field, tensor in fields.left.items())
        raise ValueError(f"it has {found}, but config.json has no quantization_config with a quant_method.")
    elif method not in _SCHEMES:
        raise ValueError(f"quant_method is {method!r}, expected one of mxfp4, {', '.join(_SCHEMES)}.")
    else:
        result = _SCHEMES[method](fields, config)
    if fields.left:
        raise ValueError(f"the meaning of its tensor {next(iter(fields.left))} is not known.")
    return result


def wrap_finegrained(weight: Tensor, scales: Tensor, block: Sequence[int] | None, parts: int) -> QuantizedWeight:
    """`quant_method: fp8`, under which DeepSeek-V4 also keeps MXFP4 experts."""
    if weight.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2):
        return QuantizedWeight.from_mxfp4(weight, scales)
    return QuantizedWeight.from_fp8(weight, scales, block, parts=parts)


def fitting_parts(weight: Tensor, scales: Tensor, block: Sequence[int] | None) -> list[int]:
    """Whether the scales of a fused gate and up matrix have the shape of 1 grid of blocks, of 2, or of either."""
    rows = weight.shape[1]
    if block is None or scales.ndim != 3 or rows // 2 % block[0] == 0:
        return [1]
    return [parts for parts in (1, 2) if scales.shape[1] == parts * math.ceil(rows // parts / block[0])] or [1]


def _parts(fields: _Fields, weight: Tensor, scales: Tensor, block: Sequence[int] | None) -> int:
    parts = fitting_parts(weight, scales, block) if fields.fused else [1]
    if len(parts) > 1:
        raise ValueError("its scales fit both one grid of blocks and a grid each for gate and up; use from_fp8.")
    return parts[0]


def _fp8(fields: _Fields, config: Config) -> QuantizedWeight:
    weight = fields.take("weight")
    scales = fields.take("weight_scale_inv", "scale_inv", "scale", "weight_scale")
    block = config.get("weight_block_size")
    return wrap_finegrained(weight, scales, block, _parts(fields, weight, scales, block))


def _modelopt(fields: _Fields, config: Config) -> QuantizedWeight:
    algorithm = config.get("quant_algo")
    if algorithm not in ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION"):
        raise ValueError(f"ModelOpt's quant_algo is {algorithm!r}, expected NVFP4 or FP8.")
    weight, scales = fields.take("weight"), fields.take("weight_scale")
    if weight.dtype == torch.float8_e4m3fn:
        return QuantizedWeight.from_fp8(weight, scales, None)
    return QuantizedWeight.from_nvfp4(weight, scales, weight_scale_2=fields.take("weight_scale_2"))


def _gptq(fields: _Fields, config: Config) -> QuantizedWeight:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ's checkpoint_format is {layout!r}, expected gptq or gptq_v2.")
    tensors = fields.take("qweight"), fields.take("scales"), fields.take("qzeros")
    g_idx = fields.take("g_idx") if config.get("desc_act") else fields.optional("g_idx")
    bits, group_size = config.get("bits", 4), config.get("group_size", 128)
    return QuantizedWeight.from_gptq(*tensors, g_idx, bits=bits, group_size=group_size, v2=layout == "gptq_v2")


def _awq(fields: _Fields, config: Config) -> QuantizedWeight:
    layout, bits = str(config.get("version") or config.get("format") or "gemm").lower(), config.get("bits", 4)
    if (layout, bits) != ("gemm", 4):
        raise ValueError(f"AWQ's version is {layout!r} with {bits} bits, expected gemm with 4.")
    tensors = fields.take("qweight"), fields.take("scales"), fields.take("qzeros")
    return QuantizedWeight.from_awq(*tensors, group_size=config.get("group_size", 128))


def _config_group(name: str, groups: list[Config]) -> Config:
    """A name is a closer match than a pattern, and a pattern than the class."""
    tests: list[Callable[[str], object]] = [
        lambda target: target == name,
        lambda target: target.startswith("re:") and re.match(target[3:], name),
        lambda target: target == "Linear" or len(groups) == 1,
    ]
    for test in tests:
        for group in groups:
            if group.get("weights") and any(map(test, group.get("targets", ["Linear"]))):
                return group
    raise ValueError("none of the config_groups of its quantization_config targets it.")


def _compressed_tensors(fields: _Fields, config: Config) -> QuantizedWeight:
    if config.get("transform_config"):
        raise ValueError("its quantization_config has a transform_config, and rotated inputs are not supported.")
    group = _config_group(fields.name, list(config.get("config_groups", {}).values()))
    layout, options = group.get("format") or config.get("format"), group["weights"]
    known = ("nvfp4-pack-", "mxfp4-pack-", "pack-", "int-", "float-", "naive-", "mxfp8-")
    if layout not in [f"{start}quantized" for start in known]:
        raise ValueError(f"the compressed-tensors format {layout!r} is not supported.")
    weight = fields.take("weight_packed" if "pack-" in layout else "weight")
    scales = fields.take("weight_scale")
    if layout == "nvfp4-pack-quantized":
        return QuantizedWeight.from_nvfp4(weight, scales, weight_global_scale=fields.take("weight_global_scale"))
    if layout == "mxfp4-pack-quantized":
        return QuantizedWeight.from_mxfp4(weight, scales)

    zeros = None if options.get("symmetric", True) else fields.take("weight_zero_point")
    # Older releases save the zero points of symmetric schemes too.
    if (unused := fields.optional("weight_zero_point")) is not None and unused.float().any():
        raise ValueError("its scheme is symmetric, but its weight_zero_point is not zero.")
    group_size = options["group_size"] if (options.get("group_size") or 0) > 0 else None
    if options.get("actorder") in (True, "group", "dynamic") and "weight_g_idx" not in fields.left:
        raise ValueError(f"its scheme has activation ordering, but the tensor {fields.name}.weight_g_idx is missing.")
    if layout == "pack-quantized":
        shapes = fields.optional("weight_shape")
        return QuantizedWeight.from_packed(
            weight,
            scales,
            zeros,
            bits=options.get("num_bits", 8),
            group_size=group_size,
            columns=None if shapes is None else int(shapes[0, -1]),
            g_idx=fields.optional("weight_g_idx"),
        )
    if weight.dtype == torch.int8:
        return QuantizedWeight.from_int8(weight, scales, zeros, group_size=group_size)
    if zeros is not None:
        raise ValueError("zero points on floating-point elements are not supported.")
    block = options.get("block_structure") or (group_size and [1, group_size])
    return QuantizedWeight.from_fp8(weight, scales, block, parts=_parts(fields, weight, scales, block))


_SCHEMES: dict[str, Callable[[_Fields, Config], QuantizedWeight]] = {
    "fp8": _fp8,
    "mxfp8": lambda fields, config: _fp8(fields, {"weight_block_size": [1, 32], **config}),
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}
