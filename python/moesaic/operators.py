"""The operators. T tokens, H hidden size, I intermediate size, E experts, k experts per token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moesaic import _autograd, _ops  # noqa: F401 (_autograd registers the gradients)
from moesaic._dispatch import copy_to
from moesaic._ops import spread_activation, spread_weights
from moesaic.activation import Activation
from moesaic.quantized import QuantizedWeight

Weights = Tensor | QuantizedWeight
AnyActivation = str | Activation | Callable[[Tensor], Tensor]

_IDENTITY_ROW = -3


def moe(
    x: Tensor,
    w1: Weights,
    w2: Weights,
    logits: Tensor | None = None,
    top_k: int | None = None,
    *,
    router: Tensor | None = None,
    router_bias: Tensor | None = None,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    group_top: int | None = None,
    eps: float = 0.0,
    expert_scale: Tensor | None = None,
    ids: Tensor | None = None,
    jitter: float = 0.01,
    shared: int = 0,
    shared_weights: Tensor | None = None,
    activation: AnyActivation = "swiglu",
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    interleaved: bool = False,
    first_expert: int = 0,
    num_experts: int | None = None,
    identity_from: int | None = None,
    weight_on_input: bool = False,
    recompute: bool = False,
    grad_buffers: tuple[Tensor, Tensor] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The whole layer: `route` followed by `experts`, with the options of both, in fewer launches.

    Give either `logits` [..., E], or `router` [E, H] and optionally `router_bias` [E], from which the logits are
    computed in fp32.
    """
    _require_tensor("moe", "x", x)
    if top_k is None:
        raise TypeError("moesaic.moe: top_k is missing.")
    if (logits is None) == (router is None) or (router is None and router_bias is not None):
        raise ValueError("moesaic.moe: give either logits, or router and optionally router_bias.")
    if torch._C._is_any_autocast_enabled():
        x, w1, w2 = _autocast(x, w1, w2)
    tokens, flat_out = x, out
    if x.ndim != 2:
        tokens, logits, ids, shared_weights = _flatten("moe", x, logits=logits, ids=ids, shared_weights=shared_weights)
        flat_out = None

    routing = (top_k, score, renormalize, bias, groups, top_groups, scale, group_top, eps, expert_scale, ids, jitter,
               shared, shared_weights)  # fmt: skip
    options: tuple[Any, ...] = (interleaved, weight_on_input, num_experts, first_expert, identity_from)
    options += _training("moe", recompute, grad_buffers)
    if callable(activation):
        if router is not None:
            logits = router_logits(tokens, router, router_bias)
        weights, ids = _ops.route(logits, *routing)
        y = _experts(tokens, weights, ids, w1, w2, b1, b2, activation, options, flat_out)
    else:
        layer = (*spread_weights(w1), *spread_weights(w2), b1, b2, *spread_activation(activation), *options)
        y = _ops.moe.into((tokens, logits, router, router_bias, *routing, *layer), flat_out)
    return y if tokens is x else copy_to(out, y.view(x.shape))


def router_logits(x: Tensor, router: Tensor, router_bias: Tensor | None = None) -> Tensor:
    """Returns fp32 [..., E]: `x @ router.T + router_bias`, as `moe` computes it. `router` may have any float dtype."""
    _require_tensor("router_logits", "x", x)
    if torch._C._is_any_autocast_enabled():
        (x,) = _autocast(x)
    if x.ndim == 2:
        return _ops.router_logits(x, router, router_bias)
    logits = _ops.router_logits(*_flatten("router_logits", x), router, router_bias)
    return logits.view(*x.shape[:-1], logits.shape[1])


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
    """Chooses each token's experts. Returns fp32 weights and int32 ids, [..., top_k + shared], best first.

    A weight is `scale * expert_scale[id] * score[id] / (sum of the chosen scores + eps)`. Ties go to the lower id.

    Args:
        logits: [..., E].
        top_k: how many experts to choose.
        score: "softmax", "sigmoid", "sqrt_softplus" or "sparsemixer".
        renormalize: False leaves out the division.
        bias: [E], added to the scores for the choice only.
        groups: the experts form this many equal runs.
        top_groups: the choice is made within this many best runs.
        scale: multiplies every routed weight.
        group_top: a run ranks by the sum of its 1 or 2 best values; by default 2 with a bias and 1 without.
        eps: added to the divisor.
        expert_scale: [E].
        ids: [..., top_k], to skip the choice and compute the weights only.
        jitter: sparsemixer's threshold.
        shared: appends the ids E to E + shared - 1 to every token.
        shared_weights: their weights, [..., shared] or [..., 1]; by default 1.
    """
    _require_tensor("route", "logits", logits)
    flat = logits
    if logits.ndim != 2:
        flat, ids, shared_weights = _flatten("route", logits, ids=ids, shared_weights=shared_weights)
    weights, chosen = _ops.route(flat, top_k, score, renormalize, bias, groups, top_groups, scale, group_top, eps,
                                 expert_scale, ids, jitter, shared, shared_weights)  # fmt: skip
    if flat is logits:
        return weights, chosen
    shape = (*logits.shape[:-1], top_k + shared)
    return weights.view(shape), chosen.view(shape)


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
    out: Tensor | None = None,
    *,
    identity_from: int | None = None,
    weight_on_input: bool = False,
    recompute: bool = False,
    grad_buffers: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Sums `weight * (w2[id] @ activation(w1[id] @ x + b1[id]) + b2[id])` over each token's experts.

    Args:
        x: [..., H] in fp32, bf16 or fp16.
        w1: [E, 2I, H], or [E, I, H] ungated. A transposed view is read in place.
        w2: [E, H, I].
        weights: [..., k].
        ids: [..., k], int32 or int64. -1 is no expert.
        activation: a name, an `Activation`, or any function from rows of `w1 @ x + b1`, in the order of w1, to
            rows of width I.
        b1: [E, 2I], or [E, I] ungated.
        b2: [E, H].
        interleaved: gate and up rows alternate in w1 and b1, instead of gate being the first half.
        first_expert: the id of w1[0].
        num_experts: how many ids exist, if w1 holds only some of them. The others' slots are skipped.
        out: where to write the result; may be x.
        identity_from: ids from this one on return their input.
        weight_on_input: the weight multiplies an expert's input instead of its output.
        recompute: saves no pre-activations; the backward pass computes them again.
        grad_buffers: fp32 tensors shaped as w1 and w2. The backward pass adds those two gradients to them, and
            returns none to autograd.
    """
    _require_tensor("experts", "x", x)
    if torch._C._is_any_autocast_enabled():
        x, w1, w2 = _autocast(x, w1, w2)
    options: tuple[Any, ...] = (interleaved, weight_on_input, num_experts, first_expert, identity_from)
    options += _training("experts", recompute, grad_buffers)
    if x.ndim == 2:
        return _experts(x, weights, ids, w1, w2, b1, b2, activation, options, out)
    tokens, weights, ids = _flatten("experts", x, weights=weights, ids=ids)
    return copy_to(out, _experts(tokens, weights, ids, w1, w2, b1, b2, activation, options, None).view(x.shape))


class Permuted(NamedTuple):
    """Rows ordered by expert, then token, then slot. Rows that hold no token are zero.

    There are enough rows for any routing, so no count has to reach the host; `offsets[-1]` of them are in use.
    A tensor that `permute` was not given is None here.
    """

    rows: Any  # [R, H]
    weights: Any  # [R]
    scales: Any  # [R, C]
    row_map: Tensor  # int32 [T, k]: each slot's row; -1 for none, -2 for an invalid id, -3 for an identity expert
    counts: Tensor  # int32 [E]
    offsets: Tensor  # int32 [E + 1]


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
    """Copies each token to one row for each of its experts.

    Args:
        x: [T, H] of any dtype, or None to build the maps only.
        ids: [T, k], int32 or int64. -1 is no expert.
        num_experts: E, the number of experts that get rows.
        weights: [T, k], moved to row order unchanged.
        scales: [T, C] of any dtype, moved like x.
        pad_to: each expert's rows start at a multiple of this.
        first_expert: the id of the first of the E experts.
        total_experts: how many ids exist, if there are more than E. The others' slots get no row.
        identity_from: ids from this one on get no row, and stand for `identity` in `unpermute`.
    """
    _require_tensor("permute", "ids", ids)
    for name, tensor in (("x", x), ("weights", weights), ("scales", scales)):
        if tensor is not None:
            _require_tensor("permute", name, tensor)
    rows, row_weights, row_scales, *maps = _ops.permute(
        x, ids, num_experts, weights, scales, pad_to, total_experts, first_expert, identity_from
    )
    return Permuted(
        None if x is None else rows,
        None if weights is None else row_weights,
        None if scales is None else row_scales,
        *maps,
    )


def unpermute(
    rows: Tensor,
    row_map: Tensor,
    weights: Tensor | None = None,
    *,
    identity: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns [T, H]: the sum over j of `weights[t, j] * rows[row_map[t, j]]`, in fp32 and in the order of j.

    `identity` [T, H] is what the slots of identity experts stand for.
    """
    _require_tensor("unpermute", "rows", rows)
    return _ops.unpermute.into((rows, row_map, weights, identity), out)


def grouped_gemm(
    a: Tensor,
    b: Weights,
    counts: Tensor | None = None,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Returns [M, N]: `a[r] @ b[e] + bias[e]` for the rows r of group e, and zeros past the last group.

    Args:
        a: [M, K].
        b: [E, K, N]. A transposed view is read in place.
        counts: [E], each group's number of rows.
        offs: or else [E], each group's end.
        bias: [E, N].
        out: where to write the result.
    """
    _require_tensor("grouped_gemm", "a", a)
    if torch._C._is_any_autocast_enabled():
        a, b = _autocast(a, b)
    return _ops.grouped_gemm.into((a, *spread_weights(b), counts, offs, bias), out)


def activate(
    p: Tensor, activation: str | Activation, interleaved: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Returns [..., I] from `p` [..., 2I], or [..., I] ungated. Gate is the first half, or the even columns."""
    _require_tensor("activate", "p", p)
    if not isinstance(activation, str | Activation):
        raise TypeError(f"moesaic.activate: activation is {activation!r}, expected a name or a moesaic.Activation.")
    options = (*spread_activation(activation), interleaved)
    if p.ndim == 2:
        return _ops.activate.into((p, *options), out)
    h = _ops.activate(*_flatten("activate", p), *options)
    return copy_to(out, h.view(*p.shape[:-1], h.shape[1]))


def _experts(
    x: Tensor,
    weights: Tensor,
    ids: Any,
    w1: Weights,
    w2: Weights,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: AnyActivation,
    options: tuple[Any, ...],
    out: Tensor | None,
) -> Tensor:
    if not callable(activation):
        layer = (*spread_weights(w1), *spread_weights(w2), b1, b2, *spread_activation(activation), *options)
        return _ops.experts.into((x, weights, ids, *layer), out)

    _, weight_on_input, total, first, identity_from, recompute, w1_buffer, _ = options
    if recompute or w1_buffer is not None:
        raise ValueError("moesaic.experts: activation is a callable, which takes no recompute or grad_buffers.")
    moved = permute(x, ids, w1.shape[0], weights if weight_on_input else None,
                    first_expert=first, total_experts=total, identity_from=identity_from)  # fmt: skip
    rows = moved.rows
    if weight_on_input:
        rows = (rows * moved.weights[:, None]).to(x.dtype)
        weights = torch.where(moved.row_map == _IDENTITY_ROW, weights, 1)
    hidden = activation(grouped_gemm(rows, w1.mT, moved.counts, bias=b1)).to(x.dtype)
    rows = grouped_gemm(hidden, w2.mT, moved.counts, bias=b2)
    return unpermute(rows, moved.row_map, weights, identity=x, out=out)


def _training(op: str, recompute: bool, grad_buffers: tuple[Tensor, Tensor] | None) -> tuple[Any, ...]:
    if grad_buffers is None:
        return recompute, None, None
    if not isinstance(grad_buffers, tuple | list) or [isinstance(b, Tensor) for b in grad_buffers] != [True, True]:
        raise TypeError(f"moesaic.{op}: grad_buffers is not two tensors, expected one for w1 and one for w2.")
    return recompute, *grad_buffers


def _require_tensor(op: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"moesaic.{op}: {name} is of type {type(value).__name__}, expected a torch.Tensor.")


def _flatten(op: str, first: Tensor, **per_token: Tensor | None) -> list[Any]:
    """Merges the leading axes of `first`, and those of the other tensors unless they are merged already."""
    if first.ndim == 0:
        raise ValueError(f"moesaic.{op}: the first argument has no axes, expected at least one.")
    leading = first.shape[:-1]
    flat: list[Any] = [first.flatten(0, -2) if leading else first[None]]
    for name, tensor in per_token.items():
        if isinstance(tensor, Tensor) and tensor.ndim != 2:
            if tensor.ndim == 0 or tensor.shape[:-1] != leading:
                raise ValueError(
                    f"moesaic.{op}: {name} has shape {list(tensor.shape)}, expected the leading axes {list(leading)}."
                )
            tensor = tensor.reshape(flat[0].shape[0], tensor.shape[-1])
        flat.append(tensor)
    return flat


def _autocast(x: Tensor, *matrices: Weights) -> list[Any]:
    """Casts the operands of a product as autocast does those of `torch.matmul`."""
    if not torch.is_autocast_enabled(x.device.type):
        return [x, *matrices]
    dtype = torch.get_autocast_dtype(x.device.type)
    eligible = (torch.float32, torch.bfloat16, torch.float16)
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in eligible else t for t in (x, *matrices)]
