"""What crosses between ranks: the agreement that opens a dispatch, rows on their way out and back, and gradients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from moesaic.operators import unpermute
from moesaic.parallel import packing

Value = TypeVar("Value")

_HEADER_WORDS = 128


class Pending(Generic[Value]):
    """An exchange under way. On a GPU, `wait` holds up the current stream and not the host."""

    def __init__(self, finish: Callable[[], Value], work: dist.Work | None = None) -> None:
        self._work, self._finish = work, finish
        self._result: list[Value] = []

    def wait(self) -> Value:
        if not self._result:
            if self._work is not None:
                self._work.wait()
            self._result.append(self._finish())
        return self._result[0]


def _all_to_all(incoming: Tensor, outgoing: Tensor, received: Any, sent: Any, group: dist.ProcessGroup | None) -> Any:
    # Always with a handle to wait on: under TORCH_NCCL_BLOCKING_WAIT nothing else enforces the timeout.
    return dist.all_to_all_single(incoming, outgoing, received, sent, group, async_op=True)


def agree(
    group: dist.ProcessGroup | None, device: torch.device, claim: str, counts: Tensor | None
) -> tuple[list[int], list[int]]:
    """Exchanges `counts`, one for each rank, and returns those sent and those received. It waits for the device.

    The message has one size whatever the call, so ranks that disagree still pair up. Each learns every `claim`, and all
    raise unless they are the same.
    """
    ranks = dist.get_world_size(group)
    headers = _blank_headers(claim, ranks, device).clone()
    if counts is not None:
        headers[0, :, 0] = counts
    _all_to_all(headers[1], headers[0], None, None, group).wait()
    sent, received = headers.cpu().numpy()
    if (sent[:, 1:] != received[:, 1:]).any():
        claims: dict[bytes, list[str]] = {}
        for rank, header in enumerate(received):
            claims.setdefault(header[1:].tobytes().rstrip(b"\0") or b"no answer", []).append(str(rank))
        lines = (f"\n  rank {', '.join(who)}: {text.decode(errors='ignore')}" for text, who in claims.items())
        raise ValueError(f"moesaic.ExpertParallel: the ranks disagree.{''.join(lines)}")
    return sent[:, 0].tolist(), received[:, 0].tolist()


@functools.lru_cache(maxsize=64)
def _blank_headers(claim: str, ranks: int, device: torch.device) -> Tensor:
    """int32 [sent and received, ranks, a count and then the text]."""
    size = 4 * (_HEADER_WORDS - 1)
    headers = torch.zeros(2, ranks, _HEADER_WORDS, dtype=torch.int32, device="cpu")
    headers[0, :, 1:] = torch.frombuffer(bytearray(claim.encode()[:size].ljust(size, b"\0")), dtype=torch.int32)
    return headers.to(device)


@dataclasses.dataclass(frozen=True)
class Trip:
    """Where one batch's tokens go. Rows return by the same way, and so do gradients."""

    group: dist.ProcessGroup | None
    row_map: Tensor
    sent: list[int]  # rows to each rank
    received: list[int]  # rows from each rank
    capacity: int

    def go(self, x: Tensor, *others: Tensor | None) -> Pending[Tensor]:
        """Packs the arguments of `packing.pack` from x on, and brings the bytes that the other ranks have packed."""
        buffer = packing.pack(self.row_map, sum(self.sent), x, *others, capacity=self.capacity)
        incoming, work = self._exchange(buffer, self.sent, self.received)
        return Pending(lambda: incoming, work)

    def come_back(self, rows: Tensor) -> Pending[Tensor]:
        """Returns each received row to its token, and sums a token's rows in fp32, in the order of its slots."""
        incoming, work = self._exchange(rows.detach().contiguous(), self.received, self.sent)
        return Pending(lambda: unpermute(incoming, self.row_map), work)

    def _exchange(self, outgoing: Tensor, sent: list[int], received: list[int]) -> tuple[Tensor, dist.Work]:
        incoming = outgoing.new_empty(sum(received), outgoing.shape[1])
        return incoming, _all_to_all(incoming, outgoing, received, sent, self.group)


class Arrive(torch.autograd.Function):
    """Ties the rows and weights that a dispatch has brought to the x and weights that it sent.

    The last output is empty. `Return` takes it, so that a rank whose results do not depend on what it received, because
    it received nothing, still takes part in the backward exchanges.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor | None, trip: Trip, arrived: list[Any]
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        rows, _, ctx.ids, local_weights = arrived
        ctx.trip, ctx.weights_dtype = trip, None if weights is None else weights.dtype
        needed = zip((rows, local_weights), ctx.needs_input_grad, strict=False)
        ctx.mark_non_differentiable(*(tensor for tensor, needs in needed if tensor is not None and not needs))
        return rows, local_weights, torch.empty(0, device=x.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, d_local_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_x = d_weights = None
        if ctx.needs_input_grad[0]:
            d_x = ctx.trip.come_back(d_rows).wait()
        if ctx.needs_input_grad[1]:
            d_weights = ctx.trip.come_back(torch.where(ctx.ids >= 0, d_local_weights, 0)).wait().to(ctx.weights_dtype)
        return d_x, d_weights, None, None


class Return(torch.autograd.Function):
    """Ties the result of a combine to the rows that it sent back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, anchor: Tensor | None, trip: Trip, result: Pending[Tensor]) -> Tensor:
        ctx.trip = trip
        return result.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return packing.unpack(ctx.trip.go(gradient).wait(), packing.parts_of(gradient))[0], None, None, None
