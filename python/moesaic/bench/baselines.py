"""The operators as a careful user writes them in plain PyTorch, for speed and without our guarantees."""

import torch
from torch import Tensor
from torch.nn import functional

from moesaic import reference
from moesaic.bench.models import Model


def route(model: Model, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    if model.score == "sparsemixer":
        weights, ids = _sparsemixer(logits, model.top_k)
    else:
        scores = _scores(model.score, logits)
        choice = scores if bias is None else scores + bias
        if model.groups > 1:
            grouped = choice.unflatten(1, (model.groups, -1))
            ranks = grouped.amax(2) if bias is None else grouped.topk(min(2, grouped.shape[2])).values.sum(2)
            dropped = torch.ones_like(ranks, dtype=torch.bool).scatter_(1, ranks.topk(model.top_groups).indices, False)
            choice = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        weights, ids = choice.topk(model.top_k, sorted=False)
        if bias is not None:
            weights = scores.gather(1, ids)
    if model.renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    return weights if model.scale == 1 else weights * model.scale, ids


def _scores(score: str, logits: Tensor) -> Tensor:
    if score == "softmax":
        return logits.softmax(1, dtype=torch.float32)
    return logits.float().sigmoid() if score == "sigmoid" else functional.softplus(logits.float()).sqrt()


def _sparsemixer(logits: Tensor, top_k: int, jitter: float = 0.01) -> tuple[Tensor, Tensor]:
    weights, ids = [], []
    for _ in range(top_k):
        best, winner = logits.max(1, keepdim=True)
        far = best - logits > 2 * jitter * logits.abs().clamp(min=best)
        weights.append(logits.masked_fill(far, -torch.inf).softmax(1).gather(1, winner))
        ids.append(winner)
        logits = logits.scatter(1, winner, -torch.inf)
    return torch.cat(weights, 1), torch.cat(ids, 1)


def activate(model: Model, p: Tensor) -> Tensor:
    if model.activation != "swiglu":
        return reference.activate(p, model.activation, model.interleaved)
    gate, up = (p[:, ::2], p[:, 1::2]) if model.interleaved else p.chunk(2, 1)
    return functional.silu(gate) * up


def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slots in expert order, their experts, and where each expert ends."""
    sorted_ids, slots = ids.flatten().sort(stable=True)
    labels = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    return slots, sorted_ids, torch.searchsorted(sorted_ids, labels, right=True, out_int32=True)


def invert(slots: Tensor) -> Tensor:
    return torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=slots.device))


def permute(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slots, _, ends = sort(ids, experts)
    return x.index_select(0, slots // ids.shape[1]), invert(slots).view(ids.shape), ends


def unpermute(rows: Tensor, row_map: Tensor, weights: Tensor | None) -> Tensor:
    gathered = rows.index_select(0, row_map.flatten()).unflatten(0, row_map.shape)
    return (gathered if weights is None else gathered * weights.to(rows.dtype)[..., None]).sum(1)


def has_grouped_mm(*stacks: Tensor) -> bool:
    """Whether grouped_mm takes these weights."""
    aligned = all(size * stack.element_size() % 16 == 0 for stack in stacks for size in stack.shape[1:])
    return aligned and len(stacks[0]) < 1024


def grouped_mm_synchronizes(stack: Tensor) -> bool:
    """Without a kernel for the dtype and the GPU, grouped_mm reads the offsets on the host and loops."""
    return stack.is_cuda and (stack.dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] not in (9, 10))


def grouped_gemm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return functional.grouped_mm(a, b, offs=ends)


def looped_gemm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch.cat([rows @ b[e] for e, rows in enumerate(a.tensor_split(ends.tolist())[:-1]) if len(rows)])


def grouped_experts(
    model: Model, x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, b1: Tensor | None, b2: Tensor | None
) -> Tensor:
    """Sort, gather, two grouped_mm, weighted sum."""
    slots, sorted_ids, ends = sort(ids, model.experts)
    rows = x.index_select(0, slots // model.top_k)
    if model.weight_on_input:
        rows = rows * weights.flatten()[slots, None].to(x.dtype)

    def project(inputs: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        outputs = grouped_gemm(inputs, stack.mT, ends)
        return outputs if bias is None else outputs + bias[sorted_ids.clamp_max(model.experts - 1)]

    outputs = project(activate(model, project(rows, w1, b1)), w2, b2)
    if model.identity_experts:
        outputs = torch.where(sorted_ids[:, None] < model.experts, outputs, rows)
    return unpermute(outputs, invert(slots).view(ids.shape), None if model.weight_on_input else weights)


def looped_experts(
    model: Model, x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, b1: Tensor | None, b2: Tensor | None
) -> Tensor:
    """One pair of dense products for each expert that has a token."""
    slots, _, ends = sort(ids, model.router_width)
    tokens, factors = slots // model.top_k, weights.flatten()[slots, None].to(x.dtype)
    # Indexing a stack once per expert would make the backward pass build a whole gradient each time.
    first, second = (stack.unbind() if stack.requires_grad else stack for stack in (w1, w2))
    y = torch.zeros_like(x)
    start = 0
    for e, end in enumerate(ends.tolist()):
        if start == end:
            continue
        token, factor = tokens[start:end], factors[start:end]
        rows = x[token] * factor if model.weight_on_input else x[token]
        if e < model.experts:
            rows = activate(model, functional.linear(rows, first[e], None if b1 is None else b1[e]))
            rows = functional.linear(rows, second[e], None if b2 is None else b2[e])
        y.index_add_(0, token, rows if model.weight_on_input else rows * factor)
        start = end
    return y
