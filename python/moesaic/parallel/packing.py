"""The send buffer: which rows a token gets, and what a row holds. include/moesaic/dispatch.h defines both."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moesaic._dispatch import Operator
from moesaic.operators import unpermute

_ALIGNMENT = 16
# Rows this long are padded to whole cache lines, for at most 3% more bytes, so that they read at full speed.
_LONG_ROW, _CACHE_LINE = 4096, 128


class Part(NamedTuple):
    """What one tensor adds to a row."""

    dtype: torch.dtype
    width: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Part":
        return cls(tensor.dtype, tensor.shape[1])

    @property
    def nbytes(self) -> int:
        return self.width * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} [T, {self.width}]"


Parts = tuple[Part | None, ...]  # of x, scales, ids and weights


def parts_of(
    x: Tensor, scales: Tensor | None = None, ids: Tensor | None = None, weights: Tensor | None = None
) -> Parts:
    return (
        Part.of(x),
        None if scales is None else Part.of(scales),
        None if ids is None else Part(torch.int32, ids.shape[1]),
        None if weights is None else Part(torch.float32, weights.shape[1]),
    )


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def row_bytes(parts: Parts) -> int:
    size = sum(_round_up(part.nbytes, _ALIGNMENT) for part in parts if part)
    return _round_up(size, _CACHE_LINE) if size >= _LONG_ROW and any(parts[1:]) else max(size, _ALIGNMENT)


def unpack(buffer: Tensor, parts: Parts) -> list[Any]:
    """A view of each part, or None."""
    views, start = [], 0
    for part in parts:
        views.append(part and buffer[:, start : start + part.nbytes].view(part.dtype))
        start += _round_up(part.nbytes, _ALIGNMENT) if part else 0
    return views


def _layout_outputs(ids: Tensor, placement: Tensor, ranks: int, capacity: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(size=ids.shape, dtype=torch.int32), ids.new_empty(0 if capacity else ranks, dtype=torch.int32)


layout = Operator("dispatch_layout", "Tensor ids, Tensor placement, int ranks, int capacity", 2, _layout_outputs)
_pack_rows = Operator(
    "pack_rows",
    "Tensor x, Tensor? scales, Tensor? ids, Tensor? weights, Tensor? placement, Tensor row_map, int capacity, "
    "SymInt rows, int row_bytes",
    1,
    lambda x, *arguments: (x.new_empty(size=arguments[-2:], dtype=torch.uint8),),
)


@torch.no_grad()
def pack(
    row_map: Tensor,
    rows: int,
    x: Tensor,
    scales: Tensor | None = None,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    placement: Tensor | None = None,
    *,
    capacity: int = 0,
    zeroed: bool = False,
) -> Tensor:
    """Returns bytes [rows, row_bytes]. Without a capacity, rows that no slot maps to are zero only if `zeroed`."""
    shape = (rows, row_bytes(parts_of(x, scales, ids, weights)))
    out = x.new_zeros(shape, dtype=torch.uint8) if zeroed else None
    return _pack_rows.into((x, scales, ids, weights, placement, row_map, capacity, *shape), out)


class Spread(torch.autograd.Function):
    """Copies each row of x to the rows that `row_map` names. Unlike `permute`, it is told how many rows there are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, row_map: Tensor, rows: int, zeroed: bool) -> Tensor:
        ctx.save_for_backward(row_map)
        return unpack(pack(row_map, rows, x, zeroed=zeroed), parts_of(x))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return unpermute(gradient, *ctx.saved_tensors), None, None, None
