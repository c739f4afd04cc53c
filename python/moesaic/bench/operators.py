"""The standalone operators, at the sizes that they have in a model's layer."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import moesaic
from moesaic import reference
from moesaic.bench import baselines, data
from moesaic.bench.harness import Cell, Peer, Result, Settings, measure, relative_error, sample, words
from moesaic.bench.models import Model
from moesaic.bench.timing import calls_per_round

Benchmark = Callable[[Model, Settings], Iterator[Result]]


def _sweep(cell: Callable[[Model, Settings, str, int], Cell]) -> Benchmark:
    """The benchmark of an operator that has no weights."""

    def benchmark(model: Model, settings: Settings) -> Iterator[Result]:
        for routing, tokens in itertools.product(settings.routings, settings.tokens):
            width = model.top_k * max(model.hidden, 2 * model.intermediate) + 32 * model.router_width
            settings.machine.require_memory(3 * tokens * width * settings.dtype.itemsize, model.name)
            yield from measure(cell(model, settings, routing, tokens), settings)

    return benchmark


@_sweep
def route(model: Model, settings: Settings, routing: str, tokens: int) -> Cell:
    options = data.route_options(model, settings.device)
    count = calls_per_round(settings.device, tokens)
    calls = [(data.random_logits(model, tokens, routing, settings.device),) for _ in range(count)]
    logits = calls[0][0]

    def ours(logits: Tensor) -> tuple[Tensor, Tensor]:
        return moesaic.route(logits, model.top_k, **options)

    def by_expert(weights: Tensor, ids: Tensor) -> Tensor:
        return weights.new_zeros(len(ids), model.router_width).scatter_(1, ids.long(), weights)

    expected = by_expert(*reference.route(logits[sample(tokens)].double(), model.top_k, **options))
    return Cell(
        "route",
        model,
        tokens,
        words(routing, model.features()),
        ours,
        calls,
        check=lambda: relative_error(by_expert(*ours(logits))[sample(tokens)], expected),
        floor_us=settings.machine.floor(logits.nbytes + 8 * tokens * model.top_k),
        peers=[Peer(lambda logits: baselines.route(model, logits, options["bias"]), calls)],
        tolerance=1e-5,
    )


@_sweep
def permute(model: Model, settings: Settings, routing: str, tokens: int) -> Cell:
    x = data.random_rows(tokens, model.hidden, settings)
    calls = [(x, ids, model.experts) for _, ids in data.random_routings(model, settings, routing, tokens)]
    rows = reference.permute(x[:, :1], *calls[0][1:]).row_map[sample(tokens)].long()
    return Cell(
        "permute",
        model,
        tokens,
        words(routing),
        moesaic.permute,
        calls,
        check=lambda: relative_error(moesaic.permute(*calls[0]).rows[rows], x[sample(tokens), None]),
        floor_us=settings.machine.copy_floor(x.nbytes * (1 + model.top_k)),
        peers=[Peer(baselines.permute, calls)],
        tolerance=0,
    )


@_sweep
def unpermute(model: Model, settings: Settings, routing: str, tokens: int) -> Cell:
    rows = data.random_rows(tokens * model.top_k, model.hidden, settings)
    calls = [
        (rows, baselines.invert(baselines.sort(ids, model.experts)[0]).view(ids.shape).int(), weights)
        for weights, ids in data.random_routings(model, settings, routing, tokens)
    ]
    row_map, weights = (tensor[sample(tokens)] for tensor in calls[0][1:])
    expected = (rows[row_map].double() * weights[..., None]).sum(1)
    return Cell(
        "unpermute",
        model,
        tokens,
        words(routing),
        moesaic.unpermute,
        calls,
        check=lambda: relative_error(moesaic.unpermute(*calls[0])[sample(tokens)], expected),
        floor_us=settings.machine.copy_floor(rows.nbytes * (1 + 1 / model.top_k)),
        peers=[Peer(baselines.unpermute, calls)],
    )


@_sweep
def activate(model: Model, settings: Settings, routing: str, tokens: int) -> Cell:
    p = data.random_rows(tokens * model.top_k, data.first_outputs(model), settings)
    ours = functools.partial(moesaic.activate, activation=model.activation, interleaved=model.interleaved)
    calls = [(p,)] * calls_per_round(settings.device, tokens)
    expected = reference.activate(p[sample(len(p))].double(), model.activation, model.interleaved)
    return Cell(
        "activate",
        model,
        tokens,
        words(model.features()),
        ours,
        calls,
        check=lambda: relative_error(ours(p)[sample(len(p))], expected),
        floor_us=settings.machine.copy_floor(p.nbytes + len(p) * model.intermediate * p.element_size()),
        peers=[Peer(functools.partial(baselines.activate, model), calls)],
    )


def grouped_gemm(model: Model, settings: Settings) -> Iterator[Result]:
    """The layer's first product: K = H, and N = 2I if the activation is gated."""
    outputs = data.first_outputs(model)
    elements = model.experts * outputs * model.hidden + max(settings.tokens) * model.top_k * (model.hidden + outputs)
    settings.machine.require_memory(elements * settings.dtype.itemsize, model.name)
    stack = data.random_matrices(model, outputs, model.hidden, settings)
    for weight_format in settings.formats:
        weights = data.Weights([stack], weight_format, settings)
        for routing, tokens in itertools.product(settings.routings, settings.tokens):
            yield from measure(_gemm_cell(model, settings, weights, routing, tokens), settings)


def _gemm_cell(model: Model, settings: Settings, weights: data.Weights, routing: str, tokens: int) -> Cell:
    a = data.random_rows(tokens * model.top_k, model.hidden, settings)
    ids = [ids for _, ids in data.random_routings(model, settings, routing, tokens)]
    ends = [baselines.sort(call_ids, model.experts)[2] for call_ids in ids]
    calls = [(a, weights.ours(call)[0].mT, offs) for call, offs in enumerate(ends)]
    plain_calls = [(a, weights.plain(call)[0].mT, offs) for call, offs in enumerate(ends)]
    b, rows = plain_calls[0][1], sample(len(a))
    experts = baselines.sort(ids[0], model.experts)[1][rows].tolist()
    expected = torch.stack([a[row].double() @ b[expert].double() for row, expert in zip(rows, experts, strict=True)])

    def ours(a: Tensor, b: data.Weight, offs: Tensor) -> Tensor:
        return moesaic.grouped_gemm(a, b, offs=offs)

    peers = []
    if baselines.has_grouped_mm(b):
        peers.append(Peer(baselines.grouped_gemm, plain_calls, baselines.grouped_mm_synchronizes(b)))
    if not peers or not settings.machine.is_gpu:
        peers.append(Peer(baselines.looped_gemm, plain_calls, synchronizes=True))
    flops = 2 * a.numel() * b.shape[2]
    weight_bytes = data.experts_touched(model, torch.stack(ids).flatten(1)) * weights.bytes_per_expert
    row_bytes = a.nbytes + len(a) * b.shape[2] * a.element_size()
    return Cell(
        "grouped_gemm",
        model,
        tokens,
        words(weights.format, routing, "transposed" if model.transposed else None),
        ours,
        calls,
        check=lambda: relative_error(ours(*calls[0])[rows], expected),
        floor_us=settings.machine.floor(weight_bytes + row_bytes, flops, weights.arithmetic),
        peers=peers,
        flops=flops,
        tolerance=weights.tolerance,
    )
