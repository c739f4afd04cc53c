"""The layer's forward and backward passes together, and the memory that they take."""

import dataclasses
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from moesaic.bench import baselines, data
from moesaic.bench.harness import MIB, Cell, Peer, Result, Settings, measure, relative_error, sample, words
from moesaic.bench.layer import Layer
from moesaic.bench.models import Model
from moesaic.bench.timing import Calls, calls_per_round

Forward = Callable[..., Tensor]

# A gradient passes through twice as many roundings as the output.
TOLERANCE = 0.03


def training(model: Model, settings: Settings) -> Iterator[Result]:
    if settings.interface == "compile" or any(settings.formats):
        raise ValueError("--op training takes neither --interface compile nor a --format")
    # A step lasts milliseconds, and liger cannot be captured in a graph.
    settings = dataclasses.replace(settings, interface="eager")
    subject = Layer(model, settings, copies=3)
    for routing, tokens in itertools.product(settings.routings, settings.tokens):
        yield from measure(_cell(subject, routing, tokens), settings)


def _gradients(forward: Forward, dy: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    """Of x, w1, w2 and the gate."""
    return torch.autograd.grad(forward(*inputs), inputs[:4], dy)


def _cell(subject: Layer, routing: str, tokens: int) -> Cell:
    model, settings = subject.model, subject.settings
    x, dy = (data.random_rows(tokens, model.hidden, settings) for _ in range(2))
    gates = [subject.random_gate(tokens, routing) for _ in range(calls_per_round(settings.device, tokens))]
    touched, flops = subject.work(x, gates)
    leaves = [tensor.detach().requires_grad_() for tensor in (x, subject.w1, subject.w2)]
    calls: Calls = [(dy, *leaves, gate.requires_grad_(), bias) for gate, bias in gates]

    rivals = {"torch_us": [forward for forward, _ in subject.pytorch()], "liger_us": _liger(subject)}
    extras = _memory(subject.ours, "", *calls[0])
    if settings.peers:
        extras |= _memory(rivals["torch_us"][0], "torch_", *calls[0])
    # Each pass reads the weights, and the backward one writes all their gradients.
    weight_bytes = (2 * touched + model.experts) * subject.weights_per_expert * x.element_size()
    return Cell(
        "training",
        model,
        tokens,
        words(routing, model.features(), "router" if settings.router else None),
        functools.partial(_gradients, subject.ours),
        calls,
        check=lambda: _error(subject, *calls[0]),
        floor_us=settings.machine.floor(weight_bytes + 5 * x.nbytes, 3 * flops, settings.dtype),
        peers=[
            Peer(functools.partial(_gradients, forward), calls, column=column)
            for column, forwards in rivals.items()
            for forward in forwards
        ],
        flops=3 * flops,
        tolerance=TOLERANCE,
        extras=extras,
    )


def _liger(subject: Layer) -> list[Forward]:
    """liger-kernel's fused experts, if they are installed and can compute this layer."""
    model = subject.model
    plain = not (model.biases or model.weight_on_input or model.identity_experts) and model.activation == "swiglu"
    able = plain and model.layout == "concatenated" and subject.settings.machine.is_gpu
    if not (able and subject.settings.peers and importlib.util.find_spec("liger_kernel")):
        return []
    experts = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction

    def forward(x: Tensor, w1: Tensor, w2: Tensor, *gate: Any) -> Tensor:
        weights, ids = baselines.route(model, subject.logits(x, *gate), subject.route_options["bias"])
        return experts.apply(x, w1, w2, ids.int(), weights.to(x.dtype))

    return [forward]


def _error(subject: Layer, dy: Tensor, *inputs: Any) -> float:
    """Lets a gradient flow into the sampled tokens only, so that the reference need not see the others."""
    tokens = sample(len(dy))
    few = torch.zeros_like(dy)
    few[tokens] = dy[tokens]
    ours, exact = _gradients(subject.ours, few, *inputs), _gradients(subject.exact, dy[tokens].double(), *inputs)
    expert = int(exact[2][:, 0].abs().sum(1).argmax())

    def parts(dx: Tensor, dw1: Tensor, dw2: Tensor, d_gate: Tensor) -> list[Tensor]:
        # The gate's gradient is zero under some rules, so it is judged together with that of x.
        return [torch.cat([dx.flatten(), d_gate.flatten()]), dw1[expert].flatten(), dw2[expert].flatten()]

    return float(torch.tensor(list(map(relative_error, parts(*ours), parts(*exact)))).max())


def _memory(forward: Forward, prefix: str, dy: Tensor, *inputs: Any) -> dict[str, float]:
    """What a step saves for its backward pass besides the weights and, on a GPU, the most that it adds at once."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    if dy.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _gradients(forward, dy, *inputs)
    for weight in inputs[1:3]:
        saved.pop(weight.untyped_storage().data_ptr(), None)
    figures = {prefix + "saved_mib": sum(saved.values()) / MIB}
    if dy.is_cuda:
        figures[prefix + "peak_mib"] = (torch.cuda.max_memory_allocated() - before) / MIB
    return figures
