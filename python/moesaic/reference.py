"""Each operator in plain, differentiable PyTorch, short enough to check by eye.

It takes the operators' own arguments and shares no arithmetic with them. It computes in the dtype of its first
argument, and casts weights one expert at a time: pass `x.double()` for the truth, and bf16 for the error that plain
PyTorch makes. Routing is done in at least fp32. Arguments are not checked, and ids are read on the host.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.activation import Activation
from moesaic.operators import AnyActivation, Permuted, Weights

_NO_ROW, _IDENTITY_ROW = -1, -3


def _gelu_tanh(v: Tensor) -> Tensor:
    return functional.gelu(v, approximate="tanh")


def _relu2(v: Tensor) -> Tensor:
    return v.relu().square()


_UNGATED: dict[str, Callable[[Tensor], Tensor]] = {
    "relu2": _relu2,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": _gelu_tanh,
}
_GATED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda g, u: functional.silu(g) * u,
    "swiglu_clamp": lambda g, u: functional.silu(g.clamp(max=10)) * u.clamp(-10, 10),
    "swiglu_oai": lambda g, u: g.clamp(max=7) * torch.sigmoid(1.702 * g.clamp(max=7)) * (u.clamp(-7, 7) + 1),
    "swiglu_step": lambda g, u: functional.silu(g).clamp(max=7) * u.clamp(-7, 7),
    "situ": lambda g, u: 4 * torch.tanh(g / 4) * torch.sigmoid(g) * 25 * torch.tanh(u / 25),
    "geglu": lambda g, u: functional.gelu(g) * u,
    "geglu_tanh": lambda g, u: _gelu_tanh(g) * u,
    "reglu2": lambda g, u: _relu2(g) * u,
}
GATED_ACTIVATIONS = tuple(_GATED)
UNGATED_ACTIVATIONS = tuple(_UNGATED)


def _first_factor(a: Activation, gate: Tensor) -> Tensor:
    functions = _UNGATED | {
        "swish": lambda v: v * torch.sigmoid(a.alpha * v),
        "situ": lambda v: a.gate_beta * torch.tanh(v / a.gate_beta) * torch.sigmoid(v),
    }
    return functions[a.function](gate.clamp(max=a.gate_limit)).clamp(max=a.post_limit)


def _second_factor(a: Activation, up: Tensor) -> Tensor:
    up = up.clamp(-a.up_limit, a.up_limit)
    return (up if a.up_beta == torch.inf else a.up_beta * torch.tanh(up / a.up_beta)) + a.up_offset


def activate(p: Tensor, activation: AnyActivation, interleaved: bool = False) -> Tensor:
    if callable(activation):
        return activation(p)
    half = p.shape[-1] // 2
    gate, up = (p[..., 0::2], p[..., 1::2]) if interleaved else (p[..., :half], p[..., half:])
    if isinstance(activation, str):
        return _UNGATED[activation](p) if activation in _UNGATED else _GATED[activation](gate, up)
    if not activation.gated:
        return _first_factor(activation, p)
    return _first_factor(activation, gate) * _second_factor(activation, up)


def _best_first(values: Tensor) -> Tensor:
    """Indices along the last axis, with ties in ascending order and NaN last."""
    return (-values.detach()).argsort(dim=-1, stable=True)


def _softmax(logits: Tensor) -> Tensor:
    """NaN stays out of the sum, and a row with nothing above -inf scores 0."""
    known = logits.masked_fill(logits.isnan(), -torch.inf)
    empty = (known == -torch.inf).all(-1, keepdim=True)
    return known.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0).masked_fill(logits.isnan(), torch.nan)


def _sparsemixer(logits: Tensor, ids: Tensor, jitter: float) -> Tensor:
    scores = []
    for choice in range(ids.shape[-1]):
        winner = logits.gather(-1, ids[..., choice, None])
        close = winner - logits <= 2 * jitter * torch.maximum(logits.abs(), winner)
        rivals = close.scatter(-1, ids[..., :choice], False)
        scores.append(1 / (logits - winner).masked_fill(~rivals, -torch.inf).exp().sum(-1))
    return torch.stack(scores, -1)


def _mask_groups(values: Tensor, groups: int, top_groups: int, group_top: int) -> Tensor:
    runs = values.unflatten(-1, (groups, values.shape[-1] // groups))
    ranks = runs.gather(-1, _best_first(runs)[..., :group_top]).sum(-1)
    losers = torch.ones_like(ranks, dtype=torch.bool).scatter(-1, _best_first(ranks)[..., :top_groups], False)
    return runs.masked_fill(losers[..., None], -torch.inf).flatten(-2)


def route(
    logits: Tensor,
    top_k: int,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    *,
    group_top: int | None = None,
    eps: float = 0.0,
    expert_scale: Tensor | None = None,
    ids: Tensor | None = None,
    jitter: float = 0.01,
    shared: int = 0,
    shared_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "softmax": _softmax,
        "sigmoid": torch.sigmoid,
        "sqrt_softplus": lambda z: functional.softplus(z, threshold=50).sqrt(),
        "sparsemixer": lambda z: z,
    }
    scores = functions[score](logits)

    if ids is None:
        grouped = top_groups is not None and top_groups < groups
        group_top = group_top or (1 if bias is None else 2)
        # Scores rise with the logits, but can saturate.
        values = scores + bias if bias is not None else scores if grouped and group_top == 2 else logits
        ids = _best_first(_mask_groups(values, groups, top_groups or groups, group_top))[..., :top_k]
    ids = ids.long()
    weights = _sparsemixer(logits, ids, jitter) if score == "sparsemixer" else scores.gather(-1, ids.clamp(min=0))
    weights = weights.masked_fill(ids == -1, 0)

    if renormalize:
        divisor = weights.sum(-1, keepdim=True) + eps
        weights = (weights / divisor.masked_fill(divisor == 0, 1)).masked_fill(divisor == 0, 0)
    weights = scale * weights if expert_scale is None else scale * weights * expert_scale[ids]

    extra = (*ids.shape[:-1], shared)
    shared_ids = logits.shape[-1] + torch.arange(shared, device=ids.device)
    shared_weights = weights.new_ones(()) if shared_weights is None else shared_weights.to(weights.dtype)
    return torch.cat([weights, shared_weights.expand(extra)], -1), torch.cat([ids, shared_ids.expand(extra)], -1).int()


def _matrices(w: Weights, dtype: torch.dtype) -> Callable[[int], Tensor]:
    if isinstance(w, Tensor):
        matrices = w.unbind()  # indexing would make a full-size gradient for each expert
        return lambda expert: matrices[expert].to(dtype)
    return lambda expert: w[expert : expert + 1].dequantize(dtype)[0]


def _bias(b: Tensor | None, expert: int, dtype: torch.dtype) -> Tensor | None:
    return None if b is None else b[expert].to(dtype)


def experts(
    x: Tensor,
    w1: Weights,
    w2: Weights,
    weights: Tensor,
    ids: Tensor,
    activation: AnyActivation = "swiglu",
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    interleaved: bool = False,
    first_expert: int = 0,
    num_experts: int | None = None,
    *,
    identity_from: int | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    tokens, weights, ids = (t.flatten(0, -2) if t.ndim > 1 else t[None] for t in (x, weights.to(x.dtype), ids))
    first, second = _matrices(w1, x.dtype), _matrices(w2, x.dtype)
    y = torch.zeros_like(tokens)
    for global_id in ids.unique().tolist():
        token, choice = torch.where(ids == global_id)
        rows, weight, expert = tokens[token], weights[token, choice, None], global_id - first_expert
        if identity_from is not None and global_id >= identity_from:
            y.index_add_(0, token, weight * rows)
        elif 0 <= expert < w1.shape[0]:
            p = functional.linear(weight * rows if weight_on_input else rows, first(expert), _bias(b1, expert, x.dtype))
            rows = functional.linear(activate(p, activation, interleaved), second(expert), _bias(b2, expert, x.dtype))
            y.index_add_(0, token, rows if weight_on_input else weight * rows)
    return y.view(x.shape)


def moe(
    x: Tensor,
    w1: Weights,
    w2: Weights,
    logits: Tensor | None = None,
    top_k: int = 1,
    *,
    router: Tensor | None = None,
    router_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if logits is None:
        assert router is not None
        dtype = torch.promote_types(x.dtype, torch.float32)
        logits = x.to(dtype) @ router.to(dtype).T + (0 if router_bias is None else router_bias.to(dtype))
    routing = {name: options.pop(name) for name in inspect.signature(route).parameters if name in options}
    return experts(x, w1, w2, *route(logits, top_k, **routing), **options)


def permute(
    x: Tensor | None,
    ids: Tensor,
    num_experts: int,
    weights: Tensor | None = None,
    scales: Tensor | None = None,
    pad_to: int = 1,
    *,
    first_expert: int = 0,
    total_experts: int | None = None,
    identity_from: int | None = None,
) -> Permuted:
    """Returns `offsets[-1]` rows; `moesaic.permute` follows them with rows of zeros."""
    flat = ids.flatten().long()
    identity = torch.zeros_like(flat, dtype=torch.bool) if identity_from is None else flat >= identity_from
    slots = torch.where((flat >= first_expert) & (flat < first_expert + num_experts) & ~identity)[0]
    expert, order = (flat[slots] - first_expert).sort(stable=True)
    slots = slots[order]

    counts = expert.bincount(minlength=num_experts)
    offsets = functional.pad(((counts + pad_to - 1) // pad_to * pad_to).cumsum(0), (1, 0))
    row = offsets[expert] + torch.arange(len(slots), device=ids.device) - (counts.cumsum(0) - counts)[expert]
    row_map = torch.where(identity, _IDENTITY_ROW, _NO_ROW).index_put((slots,), row)

    def move(values: Tensor | None, index: Tensor) -> Tensor | None:
        if values is None:
            return None
        return values.new_zeros((int(offsets[-1]), *values.shape[1:])).index_put((row,), values[index])

    token = slots // max(ids.shape[1], 1)
    moved_weights = move(None if weights is None else weights.flatten(), slots)
    maps = (row_map.view(ids.shape).int(), counts.int(), offsets.int())
    return Permuted(move(x, token), moved_weights, move(scales, token), *maps)


def unpermute(
    rows: Tensor, row_map: Tensor, weights: Tensor | None = None, *, identity: Tensor | None = None
) -> Tensor:
    y = rows.new_zeros((len(row_map), rows.shape[1]))
    for choice, row in enumerate(row_map.long().T):
        term = torch.zeros_like(y).index_put((row >= 0,), rows[row[row >= 0]])
        if identity is not None:
            term = torch.where(row[:, None] == _IDENTITY_ROW, identity.to(y.dtype), term)
        y = y + (term if weights is None else term * weights[:, choice, None].to(y.dtype))
    return y


def grouped_gemm(
    a: Tensor, b: Weights, counts: Tensor | None = None, offs: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    ends = offs if counts is None else counts.cumsum(0)
    assert ends is not None
    *groups, rest = a.tensor_split(ends.tolist())
    matrix = _matrices(b, a.dtype)
    products = [functional.linear(rows, matrix(e).T, _bias(bias, e, a.dtype)) for e, rows in enumerate(groups)]
    return torch.cat([*products, a.new_zeros((len(rest), b.shape[2]))])
