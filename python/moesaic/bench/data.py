"""Random inputs for a model."""

import copy
import math
from typing import Any

import torch

import moesaic
from moesaic.bench import baselines
from moesaic.bench.harness import FP8_TOLERANCE, TOLERANCE, Settings
from moesaic.bench.models import Model
from moesaic.bench.timing import calls_per_round

Weight = torch.Tensor | moesaic.QuantizedWeight


def route_options(model: Model, device: torch.device) -> dict[str, Any]:
    """The keywords of moesaic.route for this model."""
    return {
        "score": model.score,
        "renormalize": model.renormalize,
        "bias": torch.randn(model.router_width, device=device) * _bias_size(model) if model.selection_bias else None,
        "groups": model.groups,
        "top_groups": model.top_groups,
        "scale": model.scale,
    }


def _bias_size(model: Model) -> float:
    """Small beside the differences between scores, so that routing stays even."""
    return 0.01 / model.router_width if model.score == "softmax" else 0.001


def popularity(model: Model, routing: str, device: torch.device) -> torch.Tensor:
    """What is added to each expert's logits. Skewed, the n-th most popular expert gets -ln n."""
    if routing == "even":
        return torch.zeros(model.router_width, device=device)
    offsets = -torch.log1p(torch.randperm(model.router_width, device=device).float())
    return offsets - offsets.mean()


def random_logits(model: Model, tokens: int, routing: str, device: torch.device) -> torch.Tensor:
    return torch.randn(tokens, model.router_width, device=device) + popularity(model, routing, device)


def random_routings(
    model: Model, settings: Settings, routing: str, tokens: int
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Weights and int32 ids for each call of a round."""
    plain, count = model.plain(), calls_per_round(settings.device, tokens)
    chosen = (
        baselines.route(plain, random_logits(plain, tokens, routing, settings.device), None) for _ in range(count)
    )
    return [(weights, ids.int()) for weights, ids in chosen]


def random_rows(rows: int, columns: int, settings: Settings, deviation: float = 1) -> torch.Tensor:
    return torch.empty(rows, columns, dtype=settings.dtype, device=settings.device).normal_(std=deviation)


def first_outputs(model: Model) -> int:
    """The rows of an expert's first matrix."""
    return model.intermediate * (2 if moesaic.Activation.named(model.activation).gated else 1)


def random_matrices(model: Model, outputs: int, inputs: int, settings: Settings) -> torch.Tensor:
    """[E, outputs, inputs], laid out as the model's are, and scaled to keep the size of their input.

    The experts are overlapping windows on one run of random numbers, which takes a CPU a tenth of the time.
    """
    shift = 67
    rows, columns = (inputs, outputs) if model.transposed else (outputs, inputs)
    numbers = random_rows(1, outputs * inputs + shift * model.experts, settings, inputs**-0.5)
    matrices = numbers.as_strided((model.experts, rows, columns), (shift, columns, 1)).contiguous()
    return matrices.mT if model.transposed else matrices


class Weights:
    """Some stacks of matrices in one format, in enough copies that no call finds its own in a cache."""

    def __init__(self, stacks: list[torch.Tensor], weight_format: str | None, settings: Settings) -> None:
        self.format = weight_format
        if weight_format is None:
            self.copies = self.plain_copies = _cold_copies(tuple(stacks), settings)
        else:
            quantized = tuple(moesaic.quantize(stack, weight_format) for stack in stacks)
            plain = tuple(stack.dequantize(settings.dtype) for stack in quantized)
            self.copies = _cold_copies(quantized, settings)
            self.plain_copies = _cold_copies(plain, settings) if settings.peers else [plain]
        self.bytes_per_expert = sum(stack.nbytes for stack in self.copies[0]) / len(stacks[0])

        in_fp8 = settings.machine.is_gpu and str(weight_format).startswith("fp8")
        self.arithmetic = torch.float8_e4m3fn if in_fp8 else settings.dtype
        self.tolerance = FP8_TOLERANCE if in_fp8 else TOLERANCE

    def ours(self, call: int) -> tuple[Weight, ...]:
        return self.copies[call % len(self.copies)]

    def plain(self, call: int = 0) -> tuple[torch.Tensor, ...]:
        """The same values, dequantised."""
        return self.plain_copies[call % len(self.plain_copies)]


def _cold_copies(stacks: tuple[Any, ...], settings: Settings) -> list[tuple[Any, ...]]:
    wanted = math.ceil(settings.machine.cold_bytes / sum(stack.nbytes for stack in stacks))
    count = min(wanted, calls_per_round(settings.device, min(settings.tokens)))
    return [stacks] + [copy.deepcopy(stacks) for _ in range(count - 1)]


def experts_touched(model: Model, ids: torch.Tensor) -> float:
    """How many experts have a token, as a mean over the calls. `ids` has one row for each call."""
    touched = torch.zeros(len(ids), model.router_width, device=ids.device).scatter_(1, ids.long(), 1)
    return float(touched[:, : model.experts].sum()) / len(ids)
