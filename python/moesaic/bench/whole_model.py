"""`moesaic bench-model`: a transformers model with random weights, before and after `moesaic.patch`."""

import argparse
import copy
import dataclasses
import functools
import importlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

import moesaic
from moesaic.bench.machine import Machine
from moesaic.bench.timing import ROUNDS, time_eager

# Where the released models differ from the defaults of their config classes.
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}
CASES = ("decode-1", "decode-16", "prefill", "training")
PROMPT_TOKENS = 16
TOLERANCE = 0.02
TURNS = 3  # that each side takes, so that a spell of load on the host cannot fall on one alone


@dataclasses.dataclass(frozen=True)
class Times:
    """Microseconds for one step."""

    blocks: float  # all the model's mixture-of-experts blocks
    model: float


@dataclasses.dataclass(frozen=True)
class Row:
    model: str
    layers: int
    case: str
    tokens: int
    theirs: Times
    ours: Times | None  # None if the output was wrong


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(CONFIGS)} (both), or a config's folder")
    parser.add_argument("--layers", type=int, default=4, help="the most layers to build (4)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tokens", type=int, default=4096, help="of a prefill or a training step (4096)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="the best one present")
    parser.add_argument("--seconds", type=float, default=2.0, help="after which a timing starts no new round (2)")


def build(source: str, layers: int, device: torch.device) -> Any:
    transformers = importlib.import_module("transformers")
    if source in CONFIGS:
        config = transformers.AutoConfig.for_model(**CONFIGS[source])
    else:
        config = transformers.AutoConfig.from_pretrained(source)
    config.num_hidden_layers = min(layers, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


class Workload:
    """One step of a model, and the calls of its mixture-of-experts blocks within that step."""

    def __init__(self, model: Any, case: str, tokens: int, seconds: float) -> None:
        self.model, self.seconds = model, seconds
        self.training, self.decoding = case == "training", case.startswith("decode")
        shape = (int(case.removeprefix("decode-")), 1) if self.decoding else (1, tokens)
        self.random_ids = functools.partial(torch.randint, model.config.vocab_size, device=model.device)
        self.ids = self.random_ids(shape)
        self.cache = None
        model.train(self.training)
        if self.decoding:
            self.cache = model(self.random_ids((shape[0], PROMPT_TOKENS)), logits_to_keep=1).past_key_values
        self.block_calls = self._record_block_calls()

    def step(self, caches: list[Any]) -> None:
        if self.training:
            self.model(self.ids, labels=self.ids, use_cache=False).loss.backward()
            self.model.zero_grad()
        else:
            self.model(self.ids, past_key_values=caches.pop(), logits_to_keep=1)

    def block_step(self, block: Any, x: Tensor) -> Tensor:
        y = block(x)
        y = y[0] if isinstance(y, tuple) else y
        if self.training:
            torch.autograd.grad(y, [x, *block.parameters()], y.detach(), allow_unused=True)
        return y.detach().flatten(0, -2)

    def time(self) -> Times:
        device = self.model.device
        blocks = time_eager(self.block_step, self.block_calls, device, self.seconds).median * len(self.block_calls)
        # Every step starts from the same length, since cuDNN plans its attention afresh for each new one.
        caches = [copy.deepcopy(self.cache) for _ in range(ROUNDS + 1)]
        return Times(blocks, time_eager(self.step, [(caches,)], device, self.seconds).median)

    def _record_block_calls(self) -> list[tuple[Any, Tensor]]:
        calls = []

        def record(block: Any, args: tuple[Tensor, ...]) -> None:
            calls.append((block, args[0].detach().clone().requires_grad_(self.training)))

        hooks = [module.register_forward_pre_hook(record) for module in self.model.modules() if _is_block(module)]
        if not hooks:
            raise ValueError("the layers that were built have no mixture-of-experts blocks")
        with torch.no_grad():
            self.model(self.ids, past_key_values=self.cache, logits_to_keep=1)
        for hook in hooks:
            hook.remove()
        return calls


def _is_block(module: torch.nn.Module) -> bool:
    return hasattr(module, "experts")


def _baselines(workload: Workload) -> list[str]:
    """transformers' default, and what `generate` replaces it with for decoding on a GPU."""
    return ["grouped_mm", "batched_mm"] if workload.decoding and workload.ids.is_cuda else ["grouped_mm"]


def _best(timings: list[Times]) -> Times:
    return Times(min(times.blocks for times in timings), min(times.model for times in timings))


def measure(name: str, model: Any, case: str, tokens: int, seconds: float) -> Row:
    default = model.config._experts_implementation
    with torch.set_grad_enabled(case == "training"):
        workload = Workload(model, case, tokens, seconds / TURNS)
        expected = workload.block_step(*workload.block_calls[0]).float()
        with moesaic.patch(model):
            actual = workload.block_step(*workload.block_calls[0]).float()
        # The median leaves out the few tokens whose logits tie in bf16.
        is_right = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() <= TOLERANCE
        theirs, ours = [], []
        for _ in range(TURNS):
            for implementation in _baselines(workload) if default == "grouped_mm" else [default]:
                model.set_experts_implementation(implementation)
                theirs.append(workload.time())
            model.set_experts_implementation(default)
            if is_right:
                with moesaic.patch(model):
                    ours.append(workload.time())
    layers = model.config.num_hidden_layers
    return Row(name, layers, case, workload.ids.numel(), _best(theirs), _best(ours) if is_right else None)


def _rows(options: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    for name in options.models or CONFIGS:
        torch.manual_seed(0)
        model = build(name, options.layers, device)
        yield from (measure(name, model, case, options.tokens, options.seconds) for case in options.cases)
        del model


def table(rows: list[Row]) -> Table:
    headings = ("layers", "tokens", "blocks ms", "patched", "speed-up", "tokens/s", "patched", "speed-up")
    grid = Table("", "", *headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in grid.columns[2:]:
        column.justify = "right"
    for row in rows:
        cells = ["WRONG"]
        if row.ours:
            pair = row.theirs, row.ours
            cells = [*(f"{t.blocks / 1e3:,.2f}" for t in pair), f"{row.theirs.blocks / row.ours.blocks:.2f}x"]
            cells += [
                *(f"{row.tokens / t.model * 1e6:,.1f}" for t in pair),
                f"{row.theirs.model / row.ours.model:.2f}x",
            ]
        grid.add_row(row.model, row.case, str(row.layers), str(row.tokens), *cells)

    def mean(time: Callable[[Times], float]) -> str:
        ratios = [time(row.theirs) / time(row.ours) for row in rows if row.ours]
        return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else ""

    grid.add_row("geometric mean", *[""] * 5, mean(lambda t: t.blocks), "", "", mean(lambda t: t.model), style="bold")
    return grid


def run(options: argparse.Namespace) -> int:
    """Returns the exit status: 1 if any output was wrong."""
    if options.layers < 1 or options.tokens < 2:
        raise ValueError(f"--layers is {options.layers} and --tokens {options.tokens}, expected at least 1 and 2")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    rows: list[Row] = []
    console = Console(highlight=False, markup=False, width=140)
    try:
        for row in _rows(options, device):
            rows.append(row)
    finally:  # an interrupted run still shows what it has measured
        if rows:
            console.print(f"bf16 on {Machine(device).name()}, eager calls", table(rows))
    return int(any(row.ours is None for row in rows))
