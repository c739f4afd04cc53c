"""The options of `moesaic bench`, and the sweep that they describe."""

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

import moesaic
from moesaic.bench import layer, operators, parallel, report, training
from moesaic.bench.config import SIZES, read_config
from moesaic.bench.harness import Result, Settings
from moesaic.bench.machine import Machine
from moesaic.bench.models import LARGEST_SIZE, LAYOUTS, Model, named

BENCHMARKS: dict[str, operators.Benchmark] = {
    "layer": layer.layer,
    "route": operators.route,
    "permute": operators.permute,
    "unpermute": operators.unpermute,
    "grouped_gemm": operators.grouped_gemm,
    "activate": operators.activate,
    "training": training.training,
    "dispatch": parallel.dispatch,
    "pack": parallel.pack,
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FORMATS = ("plain", "fp8_block", "fp8", "mxfp4", "nvfp4", "int4", "int8")
DEFAULT_MODEL = "qwen3-30b"
GPU_TOKENS = (1, 4, 16, 80, 512, 2048, 8192)
CPU_TOKENS = (1, 16, 512)
MOST_VALUES = 10_000  # in a sweep, which would take hours


def _numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for item in text.split(","):
        bounds = [int(bound) if bound.strip().isdecimal() else 0 for bound in item.split("-")]
        if len(bounds) > 2 or not 1 <= bounds[0] <= bounds[-1] <= LARGEST_SIZE:
            raise argparse.ArgumentTypeError(f"got {item!r}, expected a number or a range within 1-{LARGEST_SIZE}")
        if len(numbers) + bounds[-1] - bounds[0] >= MOST_VALUES:
            raise argparse.ArgumentTypeError(f"got more than {MOST_VALUES} values")
        numbers += range(bounds[0], bounds[-1] + 1)
    return numbers


def _list_of(*choices: str) -> dict[str, Any]:
    """The keywords of add_argument for a comma-separated list whose default is the first choice."""

    def parse(text: str) -> list[str]:
        for item in text.split(","):
            if item not in choices:
                raise argparse.ArgumentTypeError(f"got {item!r}, expected one or more of {', '.join(choices)}")
        return text.split(",")

    return {"type": parse, "default": [choices[0]], "metavar": "LIST", "help": ", ".join(choices)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A LIST is separated by commas; numbers may be ranges, as in 1-8,64. Every combination is run."
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"a name from `moesaic models`, 'standard' (7 shapes), a config.json or its folder ({DEFAULT_MODEL})",
    )
    parser.add_argument("--op", **_list_of(*BENCHMARKS))
    parser.add_argument("--tokens", type=_numbers, metavar="LIST", help="batch sizes")

    group = parser.add_argument_group("changes to the model")
    for size in SIZES:
        group.add_argument("--" + size.replace("_", "-"), type=_numbers, metavar="LIST")
    group.add_argument("--plain", action="store_true", help="keep its sizes only: softmax routing and SwiGLU")
    group.add_argument("--activation", metavar="NAME")
    group.add_argument("--layout", choices=LAYOUTS)
    group.add_argument("--biases", action=argparse.BooleanOptionalAction)

    group = parser.add_argument_group("how it runs")
    group.add_argument("--dtype", choices=DTYPES, default="bf16")
    group.add_argument("--format", **_list_of(*FORMATS))
    group.add_argument("--routing", **_list_of("even", "skewed"))
    group.add_argument("--router", action="store_true", help="start from the router's weight, not from logits")
    group.add_argument("--device", choices=("cpu", "cuda"), help="the best one present")
    group.add_argument("--backend", metavar="LIST", help="names from `moesaic info`")
    group.add_argument("--tiles", action="store_true", help="also time each tile size of the back end")
    group.add_argument("--interface", choices=("graph", "eager", "compile"), help="graph on a GPU, else eager")
    group.add_argument("--ranks", type=_numbers, default=[8], metavar="LIST", help="that --op pack packs for (8)")
    group.add_argument("--no-peers", action="store_true", help="leave PyTorch out")

    group = parser.add_argument_group("output")
    group.add_argument("--csv", metavar="FILE", help="write each row as it comes; - replaces the table")
    group.add_argument("--plot", metavar="FILE", type=Path, help="a .png, .svg or .pdf")


def _models(options: argparse.Namespace) -> list[Model]:
    models: list[Model] = []
    for source in options.models or [DEFAULT_MODEL]:
        models += [read_config(Path(source))] if Path(source).exists() else named(source)
    changes = {key: value for key in ("activation", "layout", "biases") if (value := getattr(options, key)) is not None}
    if (count := math.prod(len(getattr(options, size) or [None]) for size in SIZES)) > MOST_VALUES:
        raise ValueError(f"the lists of sizes make {count} combinations, expected at most {MOST_VALUES}")
    changed = []
    for model in models:
        for sizes in itertools.product(*(getattr(options, size) or [getattr(model, size)] for size in SIZES)):
            resized = any(getattr(options, size) for size in SIZES)
            name = "H{} I{} E{} k{}".format(*sizes) if resized else model.name
            fields: dict[str, Any] = changes | dict(zip(SIZES, sizes, strict=True), name=name)
            changed.append(dataclasses.replace(model.plain() if options.plain else model, **fields))
    return changed


def _settings(options: argparse.Namespace) -> Settings:
    usable = {info.name: info.device for info in moesaic.backends() if info.runs_here}
    if not torch.cuda.is_available():
        usable = {name: device for name, device in usable.items() if device == "cpu"}
    backends = options.backend.split(",") if options.backend else []
    device = (
        options.device
        or usable.get(backends[0] if backends else "")
        or ("cuda" if "cuda" in usable.values() else "cpu")
    )
    fitting = [name for name in usable if usable[name] == device]
    if not fitting:
        raise ValueError(f"no back end runs on --device {device} here; see `moesaic info`")
    for backend in backends:
        if backend not in fitting:
            raise ValueError(f"--backend is {backend!r}, expected one that runs on this {device}: {', '.join(fitting)}")
    if options.interface == "graph" and device == "cpu":
        raise ValueError("--interface graph needs a GPU")
    if options.plot and (options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir()):
        raise ValueError(f"--plot is {options.plot}, expected a .png, .svg or .pdf file in a folder that exists")
    return Settings(
        Machine(torch.device(device)),
        DTYPES[options.dtype],
        tokens=options.tokens or (GPU_TOKENS if device == "cuda" else CPU_TOKENS),
        formats=[None if name == "plain" else name for name in options.format],
        routings=options.routing,
        backends=backends or fitting[:1],
        interface=options.interface or ("graph" if device == "cuda" else "eager"),
        router=options.router,
        peers=not options.no_peers,
        tiles=options.tiles,
        ranks=options.ranks,
    )


def _rank() -> int:
    """Under torchrun every rank measures, each on its own data, and the first one reports."""
    return int(os.environ.get("RANK", 0))


def _sweep(names: list[str], models: list[Model], settings: Settings, record: Callable[[Result], None]) -> None:
    console = Console(stderr=True)
    # No refresh thread: it would take the interpreter from the calls that are being timed.
    with Progress(
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=_rank() > 0 or not console.is_terminal,
    ) as progress:
        task = progress.add_task("measuring", total=len(names) * len(models))
        cells = len(settings.tokens) * len(settings.formats) * len(settings.routings) * len(settings.backends)
        for done, (name, model) in enumerate(itertools.product(names, models)):
            progress.update(task, completed=done, refresh=True)
            torch.manual_seed(_rank())
            for result in BENCHMARKS[name](model, settings):
                record(result)
                progress.update(task, advance=1 / cells, refresh=True)


def run(options: argparse.Namespace) -> int:
    """Returns the exit status: 1 if any output was wrong."""
    models, settings = _models(options), _settings(options)
    results: list[Result] = []
    with contextlib.ExitStack() as stack:
        if "dispatch" in options.op:
            stack.enter_context(parallel.process_group(settings.device))
        writer = None
        if options.csv and _rank() == 0:
            file = sys.stdout if options.csv == "-" else stack.enter_context(open(options.csv, "w", encoding="utf-8"))
            writer = report.CsvWriter(file)

        def record(result: Result) -> None:
            results.append(result)
            if writer:
                writer.write(result)

        _sweep(options.op, models, settings, record)
    if _rank() == 0:
        _report(options, settings, results)
    return int(any(result.us is None for result in results))


def _report(options: argparse.Namespace, settings: Settings, results: list[Result]) -> None:
    title = f"{', '.join(options.op)} in {options.dtype} on {settings.machine.name()} ({', '.join(settings.backends)})"
    console = Console(stderr=options.csv == "-", highlight=False, width=None if sys.stdout.isatty() else 200)
    if options.csv != "-":
        interfaces = " and ".join(sorted({result.interface for result in results}))
        console.print(Text(f"{title}; {interfaces} calls, in microseconds"), report.table(results))
    console.print(f"Ceilings measured in this run: {', '.join(settings.machine.ceilings())}.")
    if summary := report.tile_summary(results):
        console.print(summary)
    if options.plot:
        report.plot(results, title, options.plot)
    if wrong := sum(result.us is None for result in results):
        console.print(f"{wrong} of {len(results)} outputs were wrong, and were not timed.", style="red")
