"""Times a function over a round of calls, each with its own arguments."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

ROUNDS = 7

Function = Callable[..., Any]
Calls = Sequence[tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Timing:
    """Microseconds per call."""

    median: float
    best: float
    host: float | None = None  # until the call returns to Python, where the device runs behind it


def calls_per_round(device: torch.device, tokens: int) -> int:
    decode, middle, prefill = (32, 8, 4) if device.type == "cuda" else (16, 2, 1)
    return decode if tokens <= 16 else middle if tokens <= 512 else prefill


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_graph(function: Function, calls: Calls) -> Timing:
    """Replays one CUDA graph that holds all the calls."""
    function(*calls[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in calls:
            function(*arguments)
    # Every replay is queued before any is awaited, so the host's launch latency is not counted.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    times = [start.elapsed_time(stop) * 1e3 / len(calls) for start, stop in itertools.pairwise(marks)]
    return Timing(statistics.median(times), min(times))


def time_eager(function: Function, calls: Calls, device: torch.device, patience: float) -> Timing:
    """Wall-clock time from Python, until the device has finished. No round starts after `patience` seconds."""
    function(*calls[0])
    synchronize(device)
    times, host_times = [], []
    deadline = time.perf_counter() + patience
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        host_times.append((time.perf_counter() - start) * 1e6 / len(calls))
        synchronize(device)
        times.append((time.perf_counter() - start) * 1e6 / len(calls))
        if time.perf_counter() > deadline:
            break
    return Timing(
        statistics.median(times), min(times), statistics.median(host_times) if device.type == "cuda" else None
    )
