"""The operators' gradients.

A formula takes the saved `Call` and the gradients of the outputs, and returns the gradients of inputs by name. It is
traced by torch.compile, so all it does is call operators.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from moesaic import _ops
from moesaic._dispatch import Operator

_NO_ROW, _INVALID_ROW = -1, -2

Gradients = dict[str, Tensor | None]


class Call(dict[str, Any]):
    """A forward call's arguments and saved outputs, by name."""

    needs: Collection[str] = ()  # the arguments that want a gradient

    def arguments_of(self, operator: Operator, **changes: Any) -> list[Any]:
        return [changes[name] if name in changes else self[name] for name in operator.argument_names]

    def run_backward(self, operator: Operator, gradients: tuple[str, ...], **changes: Any) -> Gradients:
        """Calls an operator that returns `gradients`, and is told which of them are needed."""
        needs = [name in self.needs for name in gradients]
        return dict(zip(gradients, operator(*self.arguments_of(operator, needs=needs, **changes)), strict=True))


def _gradient_of(
    operator: Operator, saved_outputs: dict[str, int] | None = None, unsaved: Collection[str] = ()
) -> Callable[[Callable[..., Gradients]], None]:
    """Registers a formula. Its `Call` holds None for the `unsaved` arguments. Unused gradients reach it as None."""
    names, outputs = operator.argument_names, saved_outputs or {}
    # Buffers change between the passes, which autograd would refuse in a saved tensor.
    saved_names = [name for name in (*operator.tensor_names, *outputs) if not name.endswith("_buffer")]

    def forward(ctx: Any, *args: Any) -> Any:
        output = operator(*args)
        values = dict(zip(names, args, strict=True)) | dict.fromkeys(unsaved)
        values |= {name: output[index] for name, index in outputs.items()}
        tensors = {name: values[name] for name in saved_names if values[name] is not None}
        ctx.values, ctx.tensor_names = values | dict.fromkeys(tensors), list(tensors)
        ctx.save_for_backward(*tensors.values())
        ctx.mark_non_differentiable(*(output[index] for index in outputs.values() if output[index] is not None))
        ctx.set_materialize_grads(False)
        return output

    def register(formula: Callable[..., Gradients]) -> None:
        def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
            call = Call(ctx.values | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)))
            call.needs = set(itertools.compress(names, ctx.needs_input_grad))
            gradients = formula(call, *d_outputs) if any(d is not None for d in d_outputs) else {}
            return tuple(gradients.get(name) if name in call.needs else None for name in names)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(operator.registered.name(), (torch.autograd.Function,), methods)
        operator.with_gradient = function.apply

    return register


def _moe_by_steps(*args: Any) -> Tensor:
    call = Call(zip(_ops.moe.argument_names, args, strict=True))
    if call["router"] is not None:
        call["logits"] = _ops.router_logits(*call.arguments_of(_ops.router_logits))
    call["weights"], call["ids"] = _ops.route(*call.arguments_of(_ops.route))
    return _ops.experts(*call.arguments_of(_ops.experts))


_ops.moe.with_gradient = _moe_by_steps
_ops.experts.with_gradient = lambda *args: _ops.experts_training(*args)[0]


@_gradient_of(_ops.experts_training, {"preactivations": 1})
def _experts(call: Call, d_out: Tensor, _: None) -> Gradients:
    _require_frozen(call, "w1")
    _require_frozen(call, "w2")
    names = ("x", "weights", "w1", "w2", "b1", "b2")
    changes = {"d_out": d_out, "preactivations": None if call["recompute"] else call["preactivations"]}
    buffers = {f"{w}_buffer": call[f"{w}_buffer"] if w in call.needs else None for w in ("w1", "w2")}
    if all(buffer is None for buffer in buffers.values()):
        return call.run_backward(_ops.experts_backward, names, **changes)
    return call.run_backward(_ops.experts_backward_accumulate, names, **changes, **buffers) | {"w1": None, "w2": None}


@_gradient_of(_ops.route, {"chosen": 1}, unsaved=["bias"])
def _route(call: Call, d_weights: Tensor, _: None) -> Gradients:
    top_k, logits = call["top_k"], call["logits"]
    gradients: Gradients = {}
    if "logits" in call.needs:
        gradients["logits"] = _ops.route_backward(*call.arguments_of(_ops.route_backward, d_weights=d_weights))
    if "shared_weights" in call.needs:
        gradients["shared_weights"] = d_weights[:, top_k:].sum_to_size(call["shared_weights"].shape)
    if "expert_scale" in call.needs:
        # Sparsemixer takes no given ids, but it takes no bias either, so it chooses the same ones again.
        ids = call["chosen"][:, :top_k]
        given = None if call["score"] == "sparsemixer" else ids
        unscaled = _ops.route(*call.arguments_of(_ops.route, expert_scale=None, ids=given))[0]
        terms = (unscaled * d_weights)[:, :top_k]
        by_token = terms.new_zeros(logits.shape).scatter_add(1, ids.long().clamp(min=0), terms)
        gradients["expert_scale"] = by_token.sum(0)
    return gradients


@_gradient_of(_ops.router_logits)
def _router_logits(call: Call, d_logits: Tensor) -> Gradients:
    dtype = torch.promote_types(call["x"].dtype, call["router"].dtype)
    rounded = d_logits.to(dtype)
    return {
        "x": rounded @ call["router"].to(dtype) if "x" in call.needs else None,
        "router": rounded.T @ call["x"].to(dtype) if "router" in call.needs else None,
        "router_bias": d_logits.sum(0) if "router_bias" in call.needs else None,
    }


@_gradient_of(_ops.permute, {"row_map": 3}, unsaved=["x", "weights", "scales"])
def _permute(
    call: Call, d_rows: Tensor | None, d_weights: Tensor | None, d_scales: Tensor | None, *_: None
) -> Gradients:
    row_map = call["row_map"].clamp(min=_NO_ROW)
    gradients: Gradients = {
        name: _ops.unpermute(d, row_map, None, None)
        for name, d in (("x", d_rows), ("scales", d_scales))
        if d is not None and name in call.needs
    }
    if d_weights is not None and "weights" in call.needs:
        gradients["weights"] = _ops.unpermute(d_weights[:, None], row_map.view(-1, 1), None, None).view(row_map.shape)
    return gradients


@_gradient_of(_ops.unpermute)
def _unpermute(call: Call, d_out: Tensor) -> Gradients:
    row_map, weights = call["row_map"], call["weights"]
    gradients: Gradients = {}
    if "rows" in call.needs:
        gradients["rows"] = _ops.unpermute(d_out, *_invert(row_map, weights, call["rows"].shape[0]), None)
    if "weights" in call.needs:
        gradients["weights"] = _ops.unpermute_backward(*call.arguments_of(_ops.unpermute_backward, d_out=d_out))
    if "identity" in call.needs:
        gradients["identity"] = _ops.unpermute(d_out[:0], torch.where(row_map >= 0, _NO_ROW, row_map), weights, d_out)
    return gradients


def _invert(row_map: Tensor, weights: Tensor | None, rows: int) -> tuple[Tensor, Tensor | None]:
    """Each row's token and weight, as [rows, 1]. A row that several slots name gets an invalid token."""
    slots = torch.arange(row_map.numel(), device=row_map.device)
    targets = torch.where((row_map >= 0) & (row_map < rows), row_map, rows).flatten().long()
    none = slots.new_full((rows + 1,), _NO_ROW)
    first, last = (none.scatter_reduce(0, targets, slots, how, include_self=False)[:-1] for how in ("amin", "amax"))
    tokens = torch.where(first == last, first // max(row_map.shape[1], 1), _INVALID_ROW)
    # Slot -1 reads the padding.
    return tokens[:, None], None if weights is None else torch.nn.functional.pad(weights.flatten(), (0, 1))[first, None]


@_gradient_of(_ops.grouped_gemm)
def _grouped_gemm(call: Call, d_out: Tensor) -> Gradients:
    _require_frozen(call, "b")
    return call.run_backward(_ops.grouped_gemm_backward, ("a", "b", "bias"), d_out=d_out)


@_gradient_of(_ops.activate)
def _activate(call: Call, d_out: Tensor) -> Gradients:
    return {"p": _ops.activate_backward(*call.arguments_of(_ops.activate_backward, d_out=d_out))}


def _require_frozen(call: Call, w: str) -> None:
    if call[f"{w}_element"] is not None and {w, f"{w}_scales", f"{w}_global_scales"} & set(call.needs):
        raise NotImplementedError(f"moesaic: {w} is quantised and requires a gradient, expected frozen tensors.")


def _refuse_second_derivative(*_: Any) -> Gradients:
    raise NotImplementedError("moesaic has no second derivatives.")


for _operator in (
    _ops.experts_backward,
    _ops.route_backward,
    _ops.unpermute_backward,
    _ops.grouped_gemm_backward,
    _ops.activate_backward,
):
    _gradient_of(_operator, unsaved=_operator.tensor_names)(_refuse_second_derivative)
