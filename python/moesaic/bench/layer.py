"""The whole layer, from logits to output."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import moesaic
from moesaic import reference
from moesaic.bench import baselines, data
from moesaic.bench.harness import Cell, Peer, Result, Settings, measure, relative_error, sample, words
from moesaic.bench.models import Model
from moesaic.bench.timing import Calls, calls_per_round


class Layer:
    """A model's random parameters, and the ways to compute it.

    Each way takes (x, w1, w2, gate, gate_bias). The gate is the logits or, with `settings.router`, the router's weight.
    """

    def __init__(self, model: Model, settings: Settings, copies: int = 1) -> None:
        """`copies` is how many times the caller will hold the weights and the activations."""
        self.model, self.settings = model, settings
        outputs = data.first_outputs(model)
        self.weights_per_expert = (outputs + model.intermediate) * model.hidden
        per_token = model.top_k * (3 * model.hidden + 2 * outputs) + 32 * model.router_width
        elements = model.experts * self.weights_per_expert + max(settings.tokens) * per_token
        settings.machine.require_memory(copies * elements * settings.dtype.itemsize, model.name)

        self.w1 = data.random_matrices(model, outputs, model.hidden, settings)
        self.w2 = data.random_matrices(model, model.hidden, model.intermediate, settings)
        self.b1, self.b2 = (
            data.random_rows(model.experts, size, settings, 0.1) if model.biases else None
            for size in (outputs, model.hidden)
        )
        self.route_options = data.route_options(model, settings.device)
        self.expert_options: dict[str, Any] = {
            "activation": model.activation,
            "interleaved": model.interleaved,
            "weight_on_input": model.weight_on_input,
            "b1": self.b1,
            "b2": self.b2,
        }
        if model.identity_experts:
            self.expert_options |= {"num_experts": model.router_width, "identity_from": model.experts}
        self._options = self.route_options | self.expert_options

    def random_gate(self, tokens: int, routing: str) -> tuple[Tensor, Tensor | None]:
        model, settings = self.model, self.settings
        if not settings.router:
            return data.random_logits(model, tokens, routing, settings.device), None
        router = data.random_rows(model.router_width, model.hidden, settings, model.hidden**-0.5)
        return router, None if routing == "even" else data.popularity(model, routing, settings.device).to(router)

    def logits(self, x: Tensor, gate: Tensor, gate_bias: Tensor | None) -> Tensor:
        if not self.settings.router:
            return gate
        return functional.linear(x, gate.to(x), None if gate_bias is None else gate_bias.to(x))

    def ours(self, x: Tensor, w1: data.Weight, w2: data.Weight, gate: Tensor, gate_bias: Tensor | None) -> Tensor:
        if self.settings.router:
            return moesaic.moe(x, w1, w2, None, self.model.top_k, router=gate, router_bias=gate_bias, **self._options)
        return moesaic.moe(x, w1, w2, gate, self.model.top_k, **self._options)

    def exact(self, x: Tensor, w1: Tensor, w2: Tensor, gate: Tensor, gate_bias: Tensor | None) -> Tensor:
        """In float64, for the sampled tokens only."""
        tokens = sample(len(x))
        x = x[tokens].double()
        logits = self.logits(x, gate, gate_bias) if self.settings.router else gate[tokens].double()
        return reference.moe(x, w1, w2, logits, self.model.top_k, **self._options)

    def pytorch(self) -> list[tuple[Callable[..., Tensor], bool]]:
        """PyTorch's ways that could be its fastest here, and whether each waits for the device."""

        def layer(experts: Callable[..., Tensor], x: Tensor, w1: Tensor, w2: Tensor, *gate: Any) -> Tensor:
            weights, ids = baselines.route(self.model, self.logits(x, *gate), self.route_options["bias"])
            return experts(self.model, x, w1, w2, weights, ids, self.b1, self.b2)

        looped = (functools.partial(layer, baselines.looped_experts), True)
        if not baselines.has_grouped_mm(self.w1, self.w2):
            return [looped]
        grouped = (functools.partial(layer, baselines.grouped_experts), baselines.grouped_mm_synchronizes(self.w1))
        return [grouped] if self.settings.machine.is_gpu else [grouped, looped]

    def work(self, x: Tensor, gates: list[tuple[Tensor, Tensor | None]]) -> tuple[float, float]:
        """The experts that a call touches, and its floating-point operations."""
        model = self.model
        logits = torch.cat([self.logits(x, *gate) for gate in gates])
        ids = baselines.route(model, logits, self.route_options["bias"])[1]
        rows = int((ids < model.experts).sum()) / len(gates)
        return data.experts_touched(model, ids.view(len(gates), -1)), 2 * rows * self.weights_per_expert


def layer(model: Model, settings: Settings) -> Iterator[Result]:
    subject = Layer(model, settings)
    for weight_format in settings.formats:
        weights = data.Weights([subject.w1, subject.w2], weight_format, settings)
        for routing, tokens in itertools.product(settings.routings, settings.tokens):
            yield from measure(_cell(subject, weights, routing, tokens), settings)


def _cell(subject: Layer, weights: data.Weights, routing: str, tokens: int) -> Cell:
    model, settings = subject.model, subject.settings
    x = data.random_rows(tokens, model.hidden, settings)
    gates = [subject.random_gate(tokens, routing) for _ in range(calls_per_round(settings.device, tokens))]
    calls: Calls = [(x, *weights.ours(call), *gate) for call, gate in enumerate(gates)]
    plain_calls: Calls = [(x, *weights.plain(call), *gate) for call, gate in enumerate(gates)]
    expected = subject.exact(*plain_calls[0])

    touched, flops = subject.work(x, gates)
    read_bytes = touched * weights.bytes_per_expert + 2 * x.nbytes + gates[0][0].nbytes * settings.router
    return Cell(
        "layer",
        model,
        tokens,
        words(weights.format, routing, model.features(), "router" if settings.router else None),
        subject.ours,
        calls,
        check=lambda: relative_error(subject.ours(*calls[0])[sample(tokens)], expected),
        floor_us=settings.machine.floor(read_bytes, flops, weights.arithmetic),
        peers=[Peer(function, plain_calls, synchronizes) for function, synchronizes in subject.pytorch()],
        flops=flops,
        tolerance=weights.tolerance,
    )
