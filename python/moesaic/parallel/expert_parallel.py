"""`ExpertParallel`: checks a call, has the ranks agree on it, and sends its tokens on their trip."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic import operators
from moesaic.operators import AnyActivation, Weights
from moesaic.parallel import packing
from moesaic.parallel.packing import Part
from moesaic.parallel.placement import Placement
from moesaic.parallel.transport import Arrive, Pending, Return, Trip, agree

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_MOST_EXPERTS = 2**24

Method = TypeVar("Method", bound=Callable[..., Any])


def _never_compiled(method: Method) -> Method:
    """As torch.compiler.disable, which takes seconds to import the compiler even where nothing is compiled."""
    disabled = torch._disable_dynamo(method)

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else method)(*arguments, **options)

    return cast(Method, call)


class _Options(NamedTuple):
    per_pair: bool = False
    pad_to: int = 1
    result_dtype: torch.dtype | None = None
    result_width: int | None = None


class _Format(NamedTuple):
    """What decides the size of every message, out and back."""

    parts: packing.Parts
    result: Part

    def __str__(self) -> str:
        named = zip(("x", "scales", "ids", "weights", "results"), (*self.parts, self.result), strict=True)
        return ", ".join(f"{name} {part}" for name, part in named if part)


@dataclasses.dataclass(frozen=True)
class Handle:
    """What `combine` needs of a dispatch. `dispatch` takes it too, to send other rows the same way."""

    trip: Trip
    format: _Format
    ids: Tensor  # local, for each token received
    weights: Tensor | None
    pairs: operators.Permuted | None  # with a row for each pair, the maps from the tokens received to those rows
    rows: int
    pad_to: int
    anchor: Tensor  # see Arrive

    @property
    def sent(self) -> list[int]:
        """How many rows go to each rank."""
        return self.trip.sent

    @property
    def received(self) -> list[int]:
        """How many rows come from each rank."""
        return self.trip.received

    @property
    def bytes_sent(self) -> int:
        """By the dispatch, to all ranks, this one included."""
        return sum(self.sent) * packing.row_bytes(self.format.parts)


class Dispatched(NamedTuple):
    """The tokens that have come to this rank. What does not apply is None.

    With a row for each token, rows are ordered by source rank and then token. With a row for each pair, they are
    ordered by local expert first, as by `permute`.
    """

    rows: Tensor  # [N, H]
    scales: Any  # [N, C]
    ids: Any  # per token: int32 [N, k], local, and -1 where the expert is elsewhere
    weights: Any  # per token: fp32 [N, k], and 0 where the expert is elsewhere
    counts: Any  # per pair: int32 [local experts]
    offsets: Any  # per pair: int32 [local experts + 1]
    handle: Handle


class ExpertParallel:
    """Experts spread over the ranks of a process group. Every rank makes the same calls in the same order.

    Args:
        num_experts: how many there are on all ranks together.
        group: a `torch.distributed` group, by default the world.
        placement: the rank in `group` of each expert. By default each rank has one run, and the first ranks have one
            expert more if they do not divide.
        capacity: the most tokens that a rank may send in one call. Giving it chooses the low-latency mode, in which all
            shapes are fixed and only the first call waits for the device.

    Attributes:
        local_experts: the ids of this rank's experts, ascending: a range unless `placement` is given.
    """

    def __init__(
        self,
        num_experts: int,
        group: dist.ProcessGroup | None = None,
        *,
        placement: Sequence[int] | None = None,
        capacity: int | None = None,
    ) -> None:
        if not dist.is_initialized() or dist.get_rank(group) < 0:
            raise RuntimeError("moesaic.ExpertParallel: this process is not in the group; see init_process_group.")
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self.num_experts = _in_range("num_experts", num_experts, 1, _MOST_EXPERTS)
        self.capacity = None if capacity is None else _in_range("capacity", capacity, 1, (2**31 - 1) // self.ranks)

        if placement is not None:
            placement = [_in_range(f"placement[{e}]", rank, 0, self.ranks - 1) for e, rank in enumerate(placement)]
            if len(placement) != num_experts:
                raise _refusal(
                    f"placement has {len(placement)} entries, expected one for each of {num_experts} experts."
                )
        self._placement = Placement(self.num_experts, self.ranks, placement)
        self.local_experts = self._placement.experts_of(self.rank)
        self._fixed_format: _Format | None = None
        self._unshared_error: str | None = None

    @_never_compiled
    def experts(
        self,
        x: Tensor,
        w1: Weights,
        w2: Weights,
        weights: Tensor,
        ids: Tensor,
        activation: AnyActivation = "swiglu",
        b1: Tensor | None = None,
        b2: Tensor | None = None,
        interleaved: bool = False,
        *,
        weight_on_input: bool = False,
    ) -> Tensor:
        """`moesaic.experts` on x [T, H] with global ids, where w1, w2, b1 and b2 hold the `local_experts` only."""
        x, w1, w2 = operators._autocast(x, w1, w2)

        def local(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
            return operators.experts(
                x, w1, w2, weights, ids, activation, b1, b2, interleaved, weight_on_input=weight_on_input
            )

        def rehearse(agrees: bool) -> str:
            """Meets any error of the local experts while the other ranks can still be told."""
            if w1.shape[0] != len(self.local_experts):
                raise _refusal(f"w1 holds {w1.shape[0]} experts, expected this rank's {len(self.local_experts)}.")
            if not agrees:
                return ""
            trains = local(x[:0], weights[:0], ids[:0]).requires_grad
            function = "a function" if callable(activation) else activation
            biases = b1 is not None, b2 is not None
            return f"{trains=}, w2 {list(w2.shape[1:])}, {biases=}, {interleaved=}, {weight_on_input=}, {function}"

        arrived = self._start(x, ids, weights, None, _Options(), rehearse).wait()
        with self._alone():
            results = local(arrived.rows, arrived.weights, arrived.ids)
        return self.combine(results, arrived.handle)

    @_never_compiled
    def dispatch(
        self, x: Tensor, ids: Tensor | None = None, weights: Tensor | None = None, **options: Any
    ) -> Dispatched:
        """Sends each token, once, to every rank that holds any of its experts. `dispatch_async` lists the options."""
        return self.dispatch_async(x, ids, weights, **options).wait()

    @_never_compiled
    def dispatch_async(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        scales: Tensor | None = None,
        per_pair: bool = False,
        pad_to: int = 1,
        result_dtype: torch.dtype | None = None,
        result_width: int | None = None,
        handle: Handle | None = None,
    ) -> Pending[Dispatched]:
        """`dispatch`, returning as soon as the rows are on their way.

        Args:
            x: [T, H] of any dtype. T may differ between ranks.
            ids: [T, k], global. -1 is no expert.
            weights: [T, k].
            scales: [T, C] of any dtype, moved like x.
            per_pair: return a row for each (token, local expert) pair, in expert order, and not for each token.
            pad_to: with `per_pair`, each expert's rows start at a multiple of this.
            result_dtype: that of the rows for `combine`; by default that of x, or bf16 if x is quantised.
            result_width: their width; by default H.
            handle: in place of all but x and scales, repeats an earlier dispatch without exchanging counts.
        """
        options = _Options(per_pair, pad_to, result_dtype, result_width)
        if handle is None:
            return self._start(x, ids, weights, scales, options)
        with self._alone():
            if ids is not None or weights is not None or options != _Options():
                raise _refusal("a handle comes with x and scales only.")
            _check_matrices(len(handle.trip.row_map), x=x, scales=scales)
            if (parts := packing.parts_of(x, scales))[:2] != handle.format.parts[:2]:
                given = _Format(parts, handle.format.result)
                raise _refusal(f"this call has {given}, but the handle was made for {handle.format}.")
            incoming = handle.trip.go(x, scales)

        def finish() -> Dispatched:
            arrived = packing.unpack(incoming.wait(), parts)
            rows, _, anchor = Arrive.apply(x, None, handle.trip, arrived)
            return _deliver(rows, arrived[1], dataclasses.replace(handle, anchor=anchor))

        return Pending(finish)

    @_never_compiled
    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        """Takes a result for each row that `dispatch` returned, and gives each token of this rank the sum of its own.

        Rows per token are added as they are. Rows per pair are multiplied by their weights, if the dispatch had any.
        """
        return self.combine_async(rows, handle).wait()

    @_never_compiled
    def combine_async(self, rows: Tensor, handle: Handle) -> Pending[Tensor]:
        """`combine`, returning as soon as the rows are on their way. Leave `rows` unchanged until it has finished."""
        with self._alone():
            _check_matrices(handle.rows, rows=rows)
            if (Part.of(rows), rows.device) != (handle.format.result, handle.trip.row_map.device):
                raise _refusal(
                    f"rows is {Part.of(rows)} on {rows.device}, expected {handle.format.result} on "
                    f"{handle.trip.row_map.device}. Declare other results with result_dtype and result_width."
                )
            if handle.pairs is not None:
                rows = operators.unpermute(rows, handle.pairs.row_map, handle.weights)
            result = handle.trip.come_back(rows)
        return Pending(lambda: Return.apply(rows, handle.anchor, handle.trip, result))

    @_never_compiled
    def load(self, ids: Tensor) -> Tensor:
        """int64 [num_experts]: how often each expert occurs in the `ids` of all ranks."""
        with self._alone():
            counts = operators.permute(None, ids, self.num_experts).counts.long()
        dist.all_reduce(counts, group=self.group, async_op=True).wait()
        return counts

    def _start(
        self,
        x: Tensor,
        ids: Any,
        weights: Tensor | None,
        scales: Tensor | None,
        options: _Options,
        rehearse: Callable[[bool], str] = lambda _: "",
    ) -> Pending[Dispatched]:
        """`rehearse` is told whether an agreement follows, and returns what else the ranks must agree on."""
        agrees = self._fixed_format is None and isinstance(x, Tensor)
        with self._together(x.device) if agrees else self._alone():
            form = _check_dispatch(x, ids, weights, scales, options)
            if self._fixed_format not in (None, form):
                raise _refusal(f"this call has {form}, but the first one fixed {self._fixed_format}.")
            table = self._placement.on(x.device)
            row_map, counts = packing.layout(ids, table, self.ranks, self.capacity or 0)
            experts = rehearse(agrees)

        if agrees:
            gradients = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weights)]
            layout = f"{self._placement.description}, capacity {self.capacity}, per_pair={options.per_pair}"
            claim = f"{layout}; {form}; {gradients=} {experts}"
            sent, received = agree(self.group, x.device, claim, None if self.capacity else counts)
        if self.capacity:
            self._fixed_format = form
            sent = received = [self.capacity] * self.ranks
        trip = Trip(self.group, row_map, sent, received, self.capacity or 0)
        with self._alone():
            incoming = trip.go(x, scales, ids, weights, table)

        def finish() -> Dispatched:
            _, local_scales, local_ids, _ = arrived = packing.unpack(incoming.wait(), form.parts)
            rows, local_weights, anchor = Arrive.apply(x, weights, trip, arrived)
            pairs, count = self._pairs(local_ids, options.pad_to) if options.per_pair else (None, len(rows))
            handle = Handle(trip, form, local_ids, local_weights, pairs, count, options.pad_to, anchor)
            return _deliver(rows, local_scales, handle)

        return Pending(finish)

    def _pairs(self, local_ids: Tensor, pad_to: int) -> tuple[operators.Permuted, int]:
        """The maps to expert order, and the number of rows: exact if the host may wait for it, else enough."""
        pairs = operators.permute(None, local_ids, len(self.local_experts), pad_to=pad_to)
        most = local_ids.numel() + len(self.local_experts) * (pad_to - 1)
        return pairs, most // pad_to * pad_to if self.capacity else int(pairs.offsets[-1])

    @contextlib.contextmanager
    def _together(self, device: torch.device) -> Iterator[None]:
        """For work that an agreement follows. An error takes the place of this rank's claim, so every rank raises."""
        self._require_in_step()
        try:
            yield
        except Exception as error:
            with contextlib.suppress(ValueError):
                agree(self.group, device, f"{type(error).__name__}: {error}", None)
            raise

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """For work whose errors the other ranks do not hear of.

        They wait in an exchange until their timeout. A later call from here would be taken for the missing one and give
        them wrong rows, so there is none.
        """
        self._require_in_step()
        try:
            yield
        except Exception as error:
            self._unshared_error = str(error)
            raise

    def _require_in_step(self) -> None:
        if self._unshared_error is not None:
            raise RuntimeError(
                f"moesaic.ExpertParallel: an earlier error left this rank out of step: {self._unshared_error}"
            )


def _deliver(rows: Tensor, scales: Tensor | None, handle: Handle) -> Dispatched:
    if handle.pairs is None:
        return Dispatched(rows, scales, handle.ids, handle.weights, None, None, handle)
    where = (handle.pairs.row_map, handle.rows, handle.pad_to > 1 or handle.trip.capacity > 0)
    spread = (None if tensor is None else packing.Spread.apply(tensor, *where) for tensor in (rows, scales))
    return Dispatched._make((*spread, None, None, handle.pairs.counts, handle.pairs.offsets, handle))


def _check_dispatch(x: Tensor, ids: Any, weights: Tensor | None, scales: Tensor | None, options: _Options) -> _Format:
    _check_matrices(None, x=x, ids=ids, weights=weights, scales=scales)
    if ids is None:
        raise _refusal("ids is missing.")
    if weights is not None and (weights.shape != ids.shape or weights.dtype not in _FLOATS):
        raise _refusal(f"weights is {Part.of(weights)}, expected fp32, bf16 or fp16 [T, {ids.shape[1]}].")
    if options.result_dtype not in (None, *_FLOATS):
        raise _refusal(f"result_dtype is {options.result_dtype}, expected fp32, bf16 or fp16.")
    if _in_range("pad_to", options.pad_to, 1, 2**16) > 1 and not options.per_pair:
        raise _refusal("pad_to needs per_pair=True.")
    dtype = options.result_dtype or (x.dtype if x.dtype in _FLOATS else torch.bfloat16)
    width = x.shape[1] if options.result_width is None else options.result_width
    return _Format(packing.parts_of(x, scales, ids, weights), Part(dtype, _in_range("result_width", width, 0, 2**31)))


def _refusal(message: str) -> ValueError:
    return ValueError(f"moesaic.ExpertParallel: {message}")


def _in_range(name: str, value: Any, least: int, most: int) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise _refusal(f"{name} is {value!r}, expected an integer from {least} to {most}.")
    return operator.index(value)


def _check_matrices(rows: int | None, /, **tensors: Any) -> None:
    """All that are given have these rows, or those of the first, and its device. The first must be given."""
    first = next(iter(tensors.values()))
    for name, tensor in tensors.items():
        if tensor is None and first is not None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"moesaic.ExpertParallel: {name} is of type {type(tensor).__name__}, expected a tensor.")
        if tensor.ndim != 2:
            raise _refusal(f"{name} has shape {list(tensor.shape)}, expected two axes.")
        if len(tensor) != (expected := len(first) if rows is None else rows) or tensor.device != first.device:
            raise _refusal(f"{name} has {len(tensor)} rows on {tensor.device}, expected {expected} on {first.device}.")
