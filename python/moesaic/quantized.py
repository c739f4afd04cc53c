"""Quantised expert weights, held as they lie in a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

import torch
from torch import Tensor

Element = Literal["fp8", "int8", "fp4", "int4"]

_DATA_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "fp4": torch.uint8, "int4": torch.uint8}
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu)
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_AWQ_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """One quantised matrix for each expert. Pass it wherever a weight tensor goes.

    The matrices are stored as [E, N, K], and element (n, k) of an expert stands for

        (code - zeros[i, j]) * scales[i, j] * global_scales[part]

    The N rows are `parts` equal runs (gate, then up), each with its own grid of blocks. With m the
    row's index in its part, i = part * (rows of `scales` / parts) + (m + row_offset) // block_rows and
    j = (k + column_offset) // block_columns. The offsets describe a shard that starts inside a block.

    The `from_*` constructors take a checkpoint's tensors, stacked along a first axis of experts.
    """

    data: Tensor  # e4m3 or int8 [E, N, K]; for 4-bit elements uint8 [E, N, K / 2], low nibble first
    element: Element  # an "int4" nibble is the code plus 8
    scales: Tensor  # [E, row blocks, column blocks]: float32, bfloat16, float16, e4m3 or e8m0
    zeros: Tensor | None = None  # int8, shaped as `scales`
    global_scales: Tensor | None = None  # float32 [E, parts]
    parts: int = 1
    block_rows: int = 1
    block_columns: int = 1
    row_offset: int = 0
    column_offset: int = 0
    transposed: bool = False  # the matrices stand for their transposes, [E, K, N]

    def __post_init__(self) -> None:
        if self.element not in _DATA_DTYPES:
            _refuse(f"element is {self.element!r}, expected one of {', '.join(_DATA_DTYPES)}.")
        _expect("data", self.data, (_DATA_DTYPES[self.element],), rank=3)
        experts, rows, columns = self._stored_shape
        if self.parts < 1 or rows % self.parts != 0:
            _refuse(f"parts is {self.parts}, expected a divisor of the {rows} rows.")
        if not 0 <= self.row_offset < self.block_rows:
            _refuse(f"expected 0 <= row_offset < block_rows, got {self.row_offset} and {self.block_rows}.")
        if not 0 <= self.column_offset < self.block_columns:
            _refuse(f"expected 0 <= column_offset < block_columns, got {self.column_offset} and {self.block_columns}.")
        grid = (
            experts,
            self.parts * _ceil_div(rows // self.parts + self.row_offset, self.block_rows),
            _ceil_div(columns + self.column_offset, self.block_columns),
        )
        self._expect_beside_data("scales", self.scales, _SCALE_DTYPES, grid)
        if self.zeros is not None:
            if self.element not in ("int8", "int4"):
                _refuse(f"zeros were given for {self.element} elements, which have no zero points.")
            self._expect_beside_data("zeros", self.zeros, (torch.int8,), grid)
        if self.global_scales is not None:
            self._expect_beside_data("global_scales", self.global_scales, (torch.float32,), (experts, self.parts))

    def _expect_beside_data(
        self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: tuple[int, ...]
    ) -> None:
        _expect(name, tensor, dtypes)
        if tensor.shape != shape:
            _refuse(
                f"{name} has shape {list(tensor.shape)}, expected {list(shape)} for {list(self._stored_shape)} "
                f"elements in {self.parts} part(s) with blocks of {self.block_rows}x{self.block_columns}."
            )
        if tensor.device != self.data.device:
            _refuse(f"{name} is on {tensor.device}, but data is on {self.data.device}.")

    @classmethod
    def from_fp8(
        cls, weight: Tensor, scales: Tensor, block: Sequence[int] | None = (128, 128), *, parts: int = 1
    ) -> QuantizedWeight:
        """e4m3 [E, N, K] with `weight_scale_inv` or `weight_scale`. Scales in uint8 are e8m0 bytes.

        With `block=None` there is one scale for each row, for each of gate and up, or for the whole matrix.
        Pass `parts=2` if gate and up were quantised separately and then concatenated.
        """
        _expect("weight", weight, (torch.float8_e4m3fn,), rank=3)
        scales = _exponent_bytes(scales)
        if block is None:
            scales = _one_column(scales, weight)
            block = (weight.shape[1] // scales.shape[1], weight.shape[2])
        return cls(weight, "fp8", scales, parts=parts, block_rows=block[0], block_columns=block[1])._simplified()

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> QuantizedWeight:
        """Bytes [E, N, K / 2], or gpt-oss's [E, N, K / 32, 16], with e8m0 scales [E, N, K / 32]."""
        data = _nibble_pairs("blocks", blocks)
        return cls(data.flatten(2) if data.ndim == 4 else data, "fp4", _exponent_bytes(scales), block_columns=32)

    @classmethod
    def from_nvfp4(
        cls,
        weight: Tensor,
        scales: Tensor,
        *,
        weight_scale_2: Tensor | None = None,
        weight_global_scale: Tensor | None = None,
    ) -> QuantizedWeight:
        """Bytes [E, N, K / 2] with e4m3 scales [E, N, K / 16] and global scales [E] or [E, parts].

        ModelOpt's `weight_scale_2` multiplies; the `weight_global_scale` of compressed-tensors divides.
        """
        _expect("scales", scales, (torch.float8_e4m3fn,))
        if weight_scale_2 is not None and weight_global_scale is None:
            factors = weight_scale_2.float()
        elif weight_global_scale is not None and weight_scale_2 is None:
            factors = weight_global_scale.float().reciprocal()
        else:
            _refuse("NVFP4 takes exactly one of weight_scale_2 and weight_global_scale.")
        factors = factors[..., None].flatten(1) if factors.ndim > 0 else factors.reshape(1, 1)
        data = _nibble_pairs("weight", weight)
        return cls(data, "fp4", scales, global_scales=factors, parts=factors.shape[1], block_columns=16)

    @classmethod
    def from_int8(
        cls, weight: Tensor, scales: Tensor, zero_points: Tensor | None = None, *, group_size: int | None = None
    ) -> QuantizedWeight:
        """int8 [E, N, K] with one scale for each row or matrix, or for each `group_size` elements of a row."""
        _expect("weight", weight, (torch.int8,), rank=3)
        if group_size is not None:
            return cls(weight, "int8", scales, zero_points, block_columns=group_size)
        scales = _one_column(scales, weight)
        zeros = None if zero_points is None else _one_column(zero_points, weight, "zero_points")
        rows = weight.shape[1] // scales.shape[1]
        return cls(weight, "int8", scales, zeros, block_rows=rows, block_columns=weight.shape[2])

    @classmethod
    def from_packed(
        cls,
        weight_packed: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int | None = 32,
        columns: int | None = None,
        g_idx: Tensor | None = None,
    ) -> QuantizedWeight:
        """The `pack-quantized` format of compressed-tensors: int32 [E, N, K * bits / 32].

        `columns` is K, from `weight_shape`, if the last word is padded. `group_size=None` is one group
        to a row. 4-bit elements are read in place; 8-bit ones are converted to two's complement.
        """
        data = _word_bytes("weight_packed", weight_packed, bits)
        if columns is not None:
            if _ceil_div(columns * bits, 32) != weight_packed.shape[2] or columns * bits % 8 != 0:
                _refuse(f"columns is {columns}, expected whole bytes that fill {weight_packed.shape[2]} words.")
            data = data[..., : columns * bits // 8]
        if zero_points is not None:
            zero_points = _unpack_words("zero_points", zero_points.mT, bits)[..., : data.shape[1]].mT
        return cls._from_unsigned(data, scales, zero_points, bits, group_size, g_idx)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        g_idx: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int | None = 128,
        v2: bool = False,
    ) -> QuantizedWeight:
        """GPTQ's int32 [E, K * bits / 32, N], converted without loss. `v2` is `checkpoint_format: gptq_v2`."""
        zeros = _unpack_words("qzeros", qzeros, bits)
        if not v2:
            zeros = (zeros + 1) & (2**bits - 1)
        data = _word_bytes("qweight", qweight.mT, bits)
        return cls._from_unsigned(data, scales.mT.contiguous(), zeros.mT, bits, group_size, g_idx)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, scales: Tensor, qzeros: Tensor, *, group_size: int | None = 128
    ) -> QuantizedWeight:
        """AWQ's 4-bit `gemm` layout, int32 [E, K, N / 8], converted without loss."""

        def by_output(name: str, words: Tensor) -> Tensor:
            return _unpack_words(name, words, 4).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLE_OF_OUTPUT].flatten(2).mT

        _expect("qweight", qweight, (torch.int32,), rank=3)
        experts, columns, words = qweight.shape
        if columns % 2 != 0:
            _refuse(f"qweight has {columns} inputs, but 4-bit elements need an even number.")
        data = qweight.new_empty((experts, 8 * words, columns // 2), dtype=torch.uint8)
        for expert in range(experts):
            data[expert] = pack_nibbles(by_output("qweight", qweight[expert : expert + 1]))[0]
        return cls._from_unsigned(data, scales.mT.contiguous(), by_output("qzeros", qzeros), 4, group_size, None)

    @classmethod
    def _from_unsigned(
        cls, data: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int | None, g_idx: Tensor | None
    ) -> QuantizedWeight:
        """Elements and zero points are unsigned, so that the middle of their range stands for code 0."""
        columns = data.shape[2] * 8 // bits
        if group_size is None or group_size == -1:
            group_size = columns
        if zeros is not None:
            zeros = (zeros.short() - 2 ** (bits - 1)).to(torch.int8).contiguous()
        if bits == 4:
            weight = cls(data, "int4", scales, zeros, block_columns=group_size)
        else:
            weight = cls((data ^ 0x80).view(torch.int8), "int8", scales, zeros, block_columns=group_size)
        if g_idx is not None:
            in_order = torch.arange(columns, device=g_idx.device) // group_size
            if g_idx.shape[-1:] != in_order.shape or (g_idx != in_order).any():
                _refuse("g_idx reorders the inputs (activation ordering, desc_act), which is not supported.")
        return weight if zeros is None or zeros.any() else replace(weight, zeros=None)

    @classmethod
    def concatenate(cls, weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
        """Joins gate and up, [E, I, H] each, into a copy [E, 2I, H] in which each keeps its own scales."""
        first = weights[0]
        if any(weight._layout != first._layout for weight in weights) or first.transposed:
            _refuse(f"cannot concatenate the rows of {' and '.join(map(repr, weights))}.")

        def join(tensors: list[Tensor | None]) -> Tensor | None:
            present = [tensor for tensor in tensors if tensor is not None]
            if not present:
                return None
            return _concatenate_bytes([torch.zeros_like(present[0]) if t is None else t for t in tensors])

        return replace(
            first,
            data=_concatenate_bytes([weight.data for weight in weights]),
            scales=_concatenate_bytes([weight.scales for weight in weights]),
            zeros=join([weight.zeros for weight in weights]),
            global_scales=join([weight.global_scales for weight in weights]),
            parts=first.parts * len(weights),
        )._simplified()

    @property
    def shape(self) -> torch.Size:
        """The shape in elements, as of `dequantize()`."""
        experts, rows, columns = self._stored_shape
        return torch.Size((experts, columns, rows) if self.transposed else (experts, rows, columns))

    @property
    def mT(self) -> QuantizedWeight:
        """The same memory with the last two axes swapped."""
        return replace(self, transposed=not self.transposed)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        tensors = (self.data, self.scales, self.zeros, self.global_scales)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight({self.element}, shape={list(self.shape)}, parts={self.parts}, "
            f"block={self.block_rows}x{self.block_columns}, offset=({self.row_offset}, {self.column_offset}), "
            f"scales={self.scales.dtype}, transposed={self.transposed}, device={self.device})"
        )

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> QuantizedWeight:
        target = torch.device(device)
        return self._map(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def clone(self) -> QuantizedWeight:
        """A dense copy. Take one of a slice or shard to let go of the whole."""
        return self._map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))

    def __getitem__(self, experts: slice) -> QuantizedWeight:
        """A view of some of the experts."""
        if not isinstance(experts, slice):
            raise TypeError(f"moesaic.QuantizedWeight: the index is {experts!r}, expected a slice of the experts.")
        return self._map(lambda tensor: tensor[experts])

    def merge_experts(self, count: int) -> QuantizedWeight:
        """Reads each run of `count` matrices (gate, up, gate, up, ...) as one; a view if they are dense."""
        if count < 1 or self.data.shape[0] % count != 0 or self.transposed:
            _refuse(f"cannot merge runs of {count} in {self!r}.")
        return self._map(lambda t: t.unflatten(0, (-1, count)).flatten(1, 2), self.parts * count)._simplified()

    def narrow(self, dim: int, start: int, length: int) -> QuantizedWeight:
        """A view of `length` indices of one axis. It may start and end inside a block."""
        if not -3 <= dim < 3:
            _refuse(f"dim is {dim}, expected -3 to 2.")
        dim %= 3
        if start < 0 or length < 1 or start + length > self.shape[dim]:
            _refuse(f"the shard [{start}, {start + length}) is empty or not within axis {dim} of {list(self.shape)}.")
        if dim == 0:
            return self[start : start + length]
        if length == self.shape[dim]:
            return self
        is_rows = (dim == 1) != self.transposed
        return self._narrow_rows(start, length) if is_rows else self._narrow_columns(start, length)

    def shard(self, dim: int, rank: int, ranks: int, *, gated: bool = False) -> QuantizedWeight:
        """One of `ranks` equal tensor-parallel shards of an axis, as a view.

        With `gated` the axis is a gate half and then an up half, and the shard is a copy with its share of both.
        """
        halves = 2 if gated else 1
        if not 0 <= rank < ranks or self.shape[dim] % (halves * ranks) != 0:
            _refuse(f"cannot take shard {rank} of {ranks} from axis {dim} of {list(self.shape)}.")
        length = self.shape[dim] // (halves * ranks)
        pieces = [self.narrow(dim, (half * ranks + rank) * length, length) for half in range(halves)]
        if not gated:
            return pieces[0]
        if dim % 3 != (2 if self.transposed else 1):
            _refuse(f"a gated shard is cut from the stored rows, which axis {dim} is not.")
        return self.concatenate([piece.mT for piece in pieces]).mT if self.transposed else self.concatenate(pieces)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights as a plain tensor. The operators never need this."""
        experts, rows, columns = self._stored_shape
        out = torch.empty((experts, rows, columns), dtype=dtype, device=self.device)
        exact = torch.promote_types(dtype, torch.float32)
        row = torch.arange(rows, device=self.device)
        part, row_in_part = row // (rows // self.parts), row % (rows // self.parts)
        i = part * (self.scales.shape[1] // self.parts) + (row_in_part + self.row_offset) // self.block_rows
        j = (torch.arange(columns, device=self.device) + self.column_offset) // self.block_columns
        for chunk in chunks(experts, rows * columns):
            values = self._decode(self.data[chunk], exact)
            if self.zeros is not None:
                values -= self.zeros[chunk][:, i][..., j]
            scales = self.scales[chunk].to(exact)[:, i]
            if self.global_scales is not None:
                scales *= self.global_scales[chunk][:, part, None]
            out[chunk] = values.mul_(scales[..., j])
        return out.mT if self.transposed else out

    def _decode(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        if self.element == "int4":
            return _unpack_nibbles(data).to(dtype) - 8
        if self.element == "fp4":
            magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=dtype, device=data.device)
            return torch.cat([magnitudes, -magnitudes])[_unpack_nibbles(data).int()]
        return data.to(dtype)

    @property
    def _per_byte(self) -> int:
        return 2 if self.element in ("fp4", "int4") else 1

    @property
    def _stored_shape(self) -> tuple[int, int, int]:
        experts, rows, columns = self.data.shape
        return experts, rows, columns * self._per_byte

    @property
    def _layout(self) -> tuple[object, ...]:
        return repr(self), self.global_scales is None

    def _map(self, function: Callable[[Tensor], Tensor], parts: int | None = None) -> QuantizedWeight:
        return replace(
            self,
            data=function(self.data),
            scales=function(self.scales),
            zeros=None if self.zeros is None else function(self.zeros),
            global_scales=None if self.global_scales is None else function(self.global_scales),
            parts=parts or self.parts,
        )

    def _simplified(self) -> QuantizedWeight:
        """Makes the parts one if their grids line up."""
        aligned = self.row_offset == 0 and self.data.shape[1] // self.parts % self.block_rows == 0
        return replace(self, parts=1) if self.parts > 1 and aligned and self.global_scales is None else self

    def _narrow_rows(self, start: int, length: int) -> QuantizedWeight:
        rows_per_part = self.data.shape[1] // self.parts
        part, start_in_part = divmod(start, rows_per_part)
        if start_in_part + length > rows_per_part:
            _refuse(f"the shard of rows [{start}, {start + length}) spans two parts; use shard(gated=True).")
        first, count, offset = _blocks_of(start_in_part + self.row_offset, length, self.block_rows)
        first += part * (self.scales.shape[1] // self.parts)
        return replace(
            self,
            data=self.data.narrow(1, start, length),
            scales=self.scales.narrow(1, first, count),
            zeros=None if self.zeros is None else self.zeros.narrow(1, first, count),
            global_scales=None if self.global_scales is None else self.global_scales.narrow(1, part, 1),
            parts=1,
            row_offset=offset,
        )

    def _narrow_columns(self, start: int, length: int) -> QuantizedWeight:
        if start % self._per_byte != 0 or length % self._per_byte != 0:
            _refuse(f"the shard of columns [{start}, {start + length}) splits a byte of two {self.element} elements.")
        first, count, offset = _blocks_of(start + self.column_offset, length, self.block_columns)
        return replace(
            self,
            data=self.data.narrow(2, start // self._per_byte, length // self._per_byte),
            scales=self.scales.narrow(2, first, count),
            zeros=None if self.zeros is None else self.zeros.narrow(2, first, count),
            column_offset=offset,
        )


def chunks(count: int, elements_each: int) -> list[slice]:
    """Cuts range(count) into runs small enough to hold in float32 several times over."""
    most_elements = 2**25
    step = max(1, most_elements // max(1, elements_each))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def pack_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _unpack_nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"moesaic.QuantizedWeight: {message}")


def _expect(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], rank: int | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"moesaic.QuantizedWeight: {name} is a {type(tensor).__name__}, expected a tensor.")
    if tensor.dtype not in dtypes:
        _refuse(f"{name} has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}.")
    if rank is not None and tensor.ndim != rank:
        _refuse(f"{name} has shape {list(tensor.shape)}, expected {rank} axes with the experts first.")


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def _blocks_of(start: int, length: int, block: int) -> tuple[int, int, int]:
    """The first block of a run of indices, its number of blocks, and its offset if that matters."""
    first, offset = divmod(start, block)
    count = _ceil_div(offset + length, block)
    return first, count, offset if count > 1 else 0


def _concatenate_bytes(tensors: list[Tensor]) -> Tensor:
    """torch.cat along axis 1, which is not implemented for every one-byte float."""
    if tensors[0].element_size() > 1:
        return torch.cat(tensors, dim=1)
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors], dim=1).view(tensors[0].dtype)


def _exponent_bytes(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def _nibble_pairs(name: str, tensor: Tensor) -> Tensor:
    _expect(name, tensor, (torch.uint8, torch.int8, torch.float4_e2m1fn_x2))
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def _one_column(values: Tensor, weight: Tensor, name: str = "scales") -> Tensor:
    """Values for each row, half or whole of a matrix of `weight`, as [E, count, 1]."""
    shaped = values.reshape(values.shape + (1,) * (3 - values.ndim))
    if shaped.shape[2:] != (1,) or shaped.shape[1] not in (1, 2, weight.shape[1]):
        _refuse(f"{name} has shape {list(values.shape)}, expected one for each row or matrix of {list(weight.shape)}.")
    return shaped


def _word_bytes(name: str, words: Tensor, bits: int) -> Tensor:
    if bits not in (4, 8):
        _refuse(f"{name} has {bits}-bit elements, but only 4 and 8 bits are supported.")
    _expect(name, words, (torch.int32,), rank=3)
    dense = words if words.stride(2) == 1 else words.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


def _unpack_words(name: str, words: Tensor, bits: int) -> Tensor:
    data = _word_bytes(name, words, bits)
    return _unpack_nibbles(data) if bits == 4 else data
