"""The `moesaic` command."""

import argparse
from collections.abc import Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import moesaic
from moesaic.bench import command, models, whole_model


def info(_: argparse.Namespace) -> int:
    console = Console(highlight=False, markup=False)
    console.print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} CPU threads")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    console.print(f"GPUs: {', '.join(gpus) or 'none that PyTorch can use'}")

    table = Table("back end", "device", "here", "tiles", box=box.SIMPLE_HEAD, pad_edge=False)
    built = moesaic.backends()
    served = set()
    for backend in (backend for backend in built if "/" not in backend.name):
        status = "cannot run" if not backend.runs_here else "can run" if backend.device in served else "will run"
        if backend.runs_here:
            served.add(backend.device)
        tiles = [tile.name.partition("/")[2] for tile in built if tile.name.startswith(backend.name + "/")]
        table.add_row(backend.name, backend.device, status, " ".join(tiles))
    console.print(table)
    if all(backend.device != "cuda" for backend in built):
        console.print("This build has no CUDA back end. For one, install again with the CUDA toolkit's nvcc on PATH.")
    return 0


def list_models(_: argparse.Namespace) -> int:
    table = Table("name", "hidden", "intermediate", "experts", "top-k", "", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].no_wrap = True
    for model in models.catalogue().values():
        sizes = (model.hidden, model.intermediate, model.experts, model.top_k)
        table.add_row(model.name, *map(str, sizes), model.features())
    Console().print(table)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 1 if a benchmark's output was wrong. Bad input exits with 2."""
    parser = argparse.ArgumentParser(prog="moesaic", description="Mixture-of-experts kernels for any shape.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, summary in (
        ("info", info, "show which back ends were built, and which will run here"),
        ("models", list_models, "list the models that bench knows by name"),
        ("bench", command.run, "check and time an operator, beside PyTorch and the hardware's floor"),
        ("bench-model", whole_model.run, "time a transformers model before and after moesaic.patch"),
    ):
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
    command.add_arguments(commands.choices["bench"])
    whole_model.add_arguments(commands.choices["bench-model"])
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        parser.exit(2, f"moesaic: {error}\n")
