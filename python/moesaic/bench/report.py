"""Results as a table, as CSV or as a plot."""

import csv
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TextIO

from rich import box
from rich.table import Table
from rich.text import Text

from moesaic.bench.harness import Result

# How far behind the best tile the automatic choice may be and still count as near it.
NEAR = 1.05


class CsvWriter:
    """Flushes each row, so that an interrupted sweep keeps what it has measured."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._writer = file, csv.writer(file, lineterminator="\n")
        self._writer.writerow(field.name for field in dataclasses.fields(Result))

    def write(self, result: Result) -> None:
        self._writer.writerow(map(self._field, dataclasses.astuple(result)))
        self._file.flush()

    @staticmethod
    def _field(value: object) -> object:
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            return "'" + value  # or a spreadsheet would run a folder's name as a formula
        return f"{value:.6g}" if isinstance(value, float) else value


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


# Heading, value and format. The geometric mean is shown for ratios.
RATIO = "{:.2f}x"
COLUMNS: list[tuple[str, Callable[[Result], object], str]] = [
    ("tokens", lambda r: r.tokens, "{}"),
    ("time", lambda r: r.us or "WRONG", "{:,.1f}"),
    ("host", lambda r: r.host_us, "{:,.1f}"),
    ("floor", lambda r: r.floor_us, "{:,.1f}"),
    ("over floor", lambda r: _ratio(r.us, r.floor_us), RATIO),
    ("PyTorch", lambda r: r.torch_us, "{:,.1f}"),
    ("speed-up", lambda r: _ratio(r.torch_us, r.us), RATIO),
    ("liger", lambda r: r.liger_us, "{:,.1f}"),
    ("best tile", lambda r: r.best_tile, "{}"),
    ("over best", lambda r: _ratio(r.us, r.best_tile_us), RATIO),
    ("saved MiB", lambda r: r.saved_mib, "{:,.1f}"),
    ("PyTorch saved", lambda r: r.torch_saved_mib, "{:,.1f}"),
    ("peak MiB", lambda r: r.peak_mib, "{:,.0f}"),
    ("PyTorch peak", lambda r: r.torch_peak_mib, "{:,.0f}"),
    ("sent MiB", lambda r: r.sent_mib, "{:,.2f}"),
    ("over least", lambda r: _ratio(r.sent_mib, r.least_sent_mib), RATIO),
    ("PyTorch sent", lambda r: r.torch_sent_mib, "{:,.2f}"),
    ("TFLOP/s", lambda r: r.tflops, "{:.3g}"),
    ("error", lambda r: r.error, "{:.2%}"),
]


def _series(results: Sequence[Result]) -> dict[str, list[Result]]:
    """The results that differ in their number of tokens only, under a label that tells them from the others."""
    varying = [field for field in ("operator", "backend") if len({getattr(r, field) for r in results}) > 1]
    series: dict[str, list[Result]] = {}
    for result in results:
        parts = (result.model, result.variant, *(getattr(result, field) for field in varying))
        series.setdefault(" ".join(filter(None, parts)), []).append(result)
    return series


def _cells(values: Iterable[tuple[object, str]]) -> list[Text]:
    return [
        Text("" if value is None else value if isinstance(value, str) else form.format(value)) for value, form in values
    ]


def table(results: Sequence[Result]) -> Table:
    columns = [column for column in COLUMNS if any(column[1](result) is not None for result in results)]
    grid = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, _, _ in columns:
        grid.add_column(heading.replace(" ", "\n"), justify="right", no_wrap=True)
    for label, rows in _series(results).items():
        for row in rows:
            cells = _cells((value(row), form) for _, value, form in columns)
            grid.add_row(Text(label if row is rows[0] else ""), *cells, style=None if row.us else "red")
    if len(results) > 1:
        means = ((_mean(map(value, results)) if form == RATIO else None, form) for _, value, form in columns)
        grid.add_row("geometric mean", *_cells(means), style="bold")
    return grid


def _mean(values: Iterable[object]) -> float | None:
    numbers = [value for value in values if isinstance(value, float)]
    return statistics.geometric_mean(numbers) if numbers else None


def tile_summary(results: Sequence[Result]) -> str | None:
    ratios = [ratio for result in results if (ratio := _ratio(result.us, result.best_tile_us))]
    if not ratios:
        return None
    near = sum(ratio <= NEAR for ratio in ratios)
    return f"The automatic tile is within {NEAR - 1:.0%} of the best in {near} of {len(ratios)} cells."


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """One panel for each series: time against tokens."""
    from matplotlib.figure import Figure  # slow to import, and most runs draw nothing

    series = _series(results)
    columns = min(len(series), 4)
    rows = math.ceil(len(series) / columns)
    figure = Figure(figsize=(max(3.4 * columns, 6), 3 * rows + 0.6), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize="medium")
    lines = {"us": ("moesaic", "o-C0"), "torch_us": ("PyTorch", "s-C1"), "liger_us": ("liger", "^-C2")}
    for index, (label, points) in enumerate(series.items()):
        axes = figure.add_subplot(rows, columns, index + 1, xscale="log", yscale="log", xlabel="tokens", ylabel="µs")
        axes.set_title(label, parse_math=False, fontsize="medium")
        axes.grid(alpha=0.3)
        for field, (name, style) in (lines | {"floor_us": ("floor", "--k")}).items():
            if known := sorted((point.tokens, time) for point in points if (time := getattr(point, field))):
                axes.plot(*zip(*known, strict=True), style, label=name, markersize=3, linewidth=1.2)
    figure.axes[0].legend()
    figure.savefig(path)
