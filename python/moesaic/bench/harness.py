"""Checks and times one cell of a benchmark, beside its floor and its peers."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

import moesaic
from moesaic.bench.machine import Machine
from moesaic.bench.models import Model
from moesaic.bench.timing import Calls, Function, Timing, time_eager, time_graph

# The relative error of a row above which it counts as wrong. Rounding to bf16 stays under 1%; FP8 weights, whose
# activations may be rounded to FP8 too, under 6%.
TOLERANCE = 0.015
FP8_TOLERANCE = 0.08
CHECKED_TOKENS = 4
MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Settings:
    machine: Machine
    dtype: torch.dtype
    tokens: Sequence[int]
    formats: Sequence[str | None]  # None leaves the weights as they are
    routings: Sequence[str]  # even or skewed
    backends: Sequence[str]
    interface: str
    router: bool = False
    peers: bool = True
    tiles: bool = False
    ranks: Sequence[int] = (8,)  # that the pack benchmark assumes
    patience: float = 1.5  # seconds after which a slow eager case starts no further round

    @property
    def device(self) -> torch.device:
        return self.machine.device


@dataclasses.dataclass(frozen=True)
class Peer:
    function: Function
    calls: Calls
    synchronizes: bool = False  # so it can only be timed eagerly
    column: str = "torch_us"  # of peers that share a column, the fastest counts


@dataclasses.dataclass(frozen=True)
class Cell:
    """One problem. `check` runs our function, and returns the error of its output."""

    operator: str
    model: Model
    tokens: int
    variant: str
    function: Function
    calls: Calls
    check: Function
    floor_us: float
    peers: Sequence[Peer] = ()
    flops: float = 0
    tolerance: float = TOLERANCE
    extras: dict[str, float] = dataclasses.field(default_factory=dict)  # further fields of its Result


@dataclasses.dataclass
class Result:
    """One row of the report. An output that was wrong has no time."""

    operator: str
    model: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    variant: str
    tokens: int
    backend: str
    interface: str
    error: float
    floor_us: float
    us: float | None = None
    torch_us: float | None = None
    liger_us: float | None = None
    host_us: float | None = None
    tflops: float | None = None
    best_tile: str | None = None
    best_tile_us: float | None = None
    saved_mib: float | None = None
    peak_mib: float | None = None
    torch_saved_mib: float | None = None
    torch_peak_mib: float | None = None
    sent_mib: float | None = None
    least_sent_mib: float | None = None
    torch_sent_mib: float | None = None


def words(*parts: str | None) -> str:
    """A cell's variant, from those of its properties that are not the default."""
    return " ".join(part for part in parts if part and part != "even")


def sample(tokens: int) -> list[int]:
    """The tokens to check: the first, the last and some between."""
    return sorted({(tokens - 1) * step // (CHECKED_TOKENS - 1) for step in range(CHECKED_TOKENS)})


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest over the rows; NaN if there is one in `actual`."""
    actual, expected = actual.double(), expected.double()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)).max())


def measure(cell: Cell, settings: Settings) -> Iterator[Result]:
    """One result for each back end."""
    peer_times: dict[str, float] = {}
    for peer in cell.peers if settings.peers else ():
        time = _time(peer.function, peer.calls, settings, peer.synchronizes).median
        peer_times[peer.column] = min(time, peer_times.get(peer.column, time))

    model = cell.model
    for backend in settings.backends:
        error, timing = _check_and_time(cell, settings, backend)
        result = Result(
            *(cell.operator, model.name, model.hidden, model.intermediate, model.experts, model.top_k),
            *(cell.variant, cell.tokens, backend, settings.interface, error, cell.floor_us),
        )
        vars(result).update(peer_times | cell.extras)
        if timing:
            result.us, result.host_us = timing.median, timing.host
            result.tflops = cell.flops / timing.median / 1e6 if cell.flops else None
        if timing and settings.tiles:
            _find_best_tile(cell, settings, result)
        yield result


def _time(function: Function, calls: Calls, settings: Settings, synchronizes: bool = False) -> Timing:
    if settings.interface == "graph" and not synchronizes:
        return time_graph(function, calls)
    if settings.interface == "compile" and not synchronizes:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, dynamic=False)
    return time_eager(function, calls, settings.device, settings.patience)


def _check_and_time(cell: Cell, settings: Settings, backend: str) -> tuple[float, Timing | None]:
    with moesaic.use_backend(backend):
        error = cell.check()
        if not error <= cell.tolerance:
            return error, None
        return error, _time(cell.function, cell.calls, settings)


def _find_best_tile(cell: Cell, settings: Settings, result: Result) -> None:
    for tile in (info.name for info in moesaic.backends() if info.name.startswith(result.backend + "/")):
        error, timing = _check_and_time(cell, settings, tile)
        if timing is None:
            result.backend, result.error, result.us = tile, error, None
            return
        if result.best_tile_us is None or timing.median < result.best_tile_us:
            result.best_tile, result.best_tile_us = tile.partition("/")[2], timing.median
