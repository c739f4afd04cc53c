"""Expert parallelism: dispatch and combine between real ranks, and our kernels around the exchange on their own."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

import moesaic
from moesaic.bench import baselines, data
from moesaic.bench.harness import MIB, Cell, Peer, Result, Settings, measure, relative_error, words
from moesaic.bench.models import Model
from moesaic.parallel import packing
from moesaic.parallel.placement import Placement

MODES = ("throughput", "low-latency")


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the ranks that torchrun has started, or else makes a group of this process alone."""
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def dispatch(model: Model, settings: Settings) -> Iterator[Result]:
    """Out and back, with nothing between."""
    for routing, mode, tokens in itertools.product(settings.routings, MODES, settings.tokens):
        # Every rank must make the same number of calls, and the throughput mode waits for its counts.
        interface = "graph" if settings.interface == "graph" and mode == "low-latency" else "eager"
        in_step = dataclasses.replace(settings, interface=interface, patience=math.inf)
        yield from measure(_dispatch_cell(model, settings, routing, mode, tokens), in_step)


def pack(model: Model, settings: Settings) -> Iterator[Result]:
    """The kernels of `dispatch` on one device: the buffer that would be sent stands in for the one that returns."""
    for routing, ranks, mode, tokens in itertools.product(settings.routings, settings.ranks, MODES, settings.tokens):
        yield from measure(_pack_cell(model, settings, routing, mode, tokens, ranks), settings)


class _Batch:
    """One rank's tokens, and the rows that it sends."""

    def __init__(self, model: Model, settings: Settings, routing: str, mode: str, tokens: int, ranks: int) -> None:
        self.capacity = tokens if mode == "low-latency" else None
        most_rows = tokens * max(model.top_k, ranks if self.capacity else 0)
        elements = 5 * most_rows * model.hidden + tokens * (32 * model.experts + 2 * ranks)
        settings.machine.require_memory(elements * settings.dtype.itemsize, model.name)
        self.x = data.random_rows(tokens, model.hidden, settings)
        self.calls = [(self.x, ids, weights) for weights, ids in data.random_routings(model, settings, routing, tokens)]
        self.placement = Placement(model.experts, ranks).on(settings.device)
        destinations = self.placement[self.calls[0][1], 0].long()
        self.least_rows = int(torch.zeros(tokens, ranks, device=settings.device).scatter_(1, destinations, 1).sum())
        self.row_bytes = self.x[0].nbytes
        self.variant = words(f"{ranks}-rank", mode, routing)
        self.floor_us = settings.machine.copy_floor(2 * (tokens + self.least_rows) * self.row_bytes)

    def traffic(self, bytes_sent: int) -> dict[str, float]:
        """By one dispatch."""
        return {
            "sent_mib": bytes_sent / MIB,
            "least_sent_mib": self.least_rows * self.row_bytes / MIB,
            "torch_sent_mib": self.calls[0][1].numel() * self.row_bytes / MIB,
        }


def _dispatch_cell(model: Model, settings: Settings, routing: str, mode: str, tokens: int) -> Cell:
    batch = _Batch(model, settings, routing, mode, tokens, dist.get_world_size())
    ep = moesaic.ExpertParallel(model.experts, capacity=batch.capacity)
    arrived = ep.dispatch(*batch.calls[0])
    results = arrived.rows.new_zeros((tokens * ep.ranks, model.hidden))

    def ours(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        arrived = ep.dispatch(x, ids, weights)
        return ep.combine(results[: len(arrived.rows)], arrived.handle)

    def check() -> float:
        """A token's weights sum to 1, so experts that return their input make the layer return x."""
        arrived = ep.dispatch(*batch.calls[0])
        y = ep.combine((arrived.rows * arrived.weights.sum(1, keepdim=True)).to(settings.dtype), arrived.handle)
        worst = torch.tensor(relative_error(y, batch.x), device=settings.device).nan_to_num(math.inf)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        return float(worst)

    peer = Peer(functools.partial(_usual_dispatcher, batch.placement[:, 0]), batch.calls, synchronizes=True)
    extras = batch.traffic(arrived.handle.bytes_sent)
    return Cell(
        "dispatch", model, tokens, batch.variant, ours, batch.calls, check, batch.floor_us, [peer], extras=extras
    )


def _usual_dispatcher(owners: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Sort, all_to_all_single there and back with a row for each (token, expert) pair, unsort."""
    rows, row_map, ends = baselines.permute(x, ids, len(owners))
    counts = ends.new_zeros(2, dist.get_world_size())
    counts[0].index_add_(0, owners, ends.diff(prepend=ends.new_zeros(1)))
    dist.all_to_all_single(counts[1], counts[0])
    sent, received = counts.tolist()
    arrived = rows.new_empty(sum(received), x.shape[1])
    dist.all_to_all_single(arrived, rows, received, sent)
    dist.all_to_all_single(rows, arrived, sent, received)
    return baselines.unpermute(rows, row_map, weights)


def _pack_cell(model: Model, settings: Settings, routing: str, mode: str, tokens: int, ranks: int) -> Cell:
    batch = _Batch(model, settings, routing, mode, tokens, ranks)
    capacity = batch.capacity or 0
    rows = tokens * (ranks if capacity else min(ranks, model.top_k))
    parts = packing.parts_of(batch.x, None, *batch.calls[0][1:])

    def ours(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        row_map, _ = packing.layout(ids, batch.placement, ranks, capacity)
        buffer = packing.pack(row_map, rows, x, None, ids, weights, batch.placement, capacity=capacity)
        return moesaic.unpermute(packing.unpack(buffer, parts)[0], row_map)

    def usual(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return baselines.unpermute(*baselines.permute(x, ids, model.experts)[:2], weights)

    def check() -> float:
        destinations = batch.placement[batch.calls[0][1], 0].sort(1).values
        copies = 1 + (destinations.diff(dim=1) != 0).sum(1, keepdim=True)
        return relative_error(ours(*batch.calls[0]), batch.x.float() * copies)

    used = rows if capacity else int(packing.layout(batch.calls[0][1], batch.placement, ranks, 0)[1].sum())
    extras = batch.traffic(used * packing.row_bytes(parts))
    peers = [Peer(usual, batch.calls)]
    return Cell("pack", model, tokens, batch.variant, ours, batch.calls, check, batch.floor_us, peers, extras=extras)
