"""The forward of each kind of experts module.

Weights are read from the module on every call, because PEFT, offloading and tensor parallelism put theirs there only
for the length of a call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moesaic import operators
from moesaic.quantized import QuantizedWeight
from moesaic.schemes import fitting_parts, wrap_finegrained
from moesaic.transformers.activations import activation_of
from moesaic.transformers.replace import replacement_of, unwrapped


def width_of(module: Any) -> int | None:
    """The number of outputs of the first projection, or None if gate and up are not one matrix."""
    name = _first_name(module)
    weight = getattr(module, name + "_blocks", getattr(module, name, None))
    if weight is None:
        return None
    transposed = getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
    return weight.shape[2 if transposed else 1]


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For transformers' experts hook, whose expert parallelism gives another rank's slots the id E."""
    w1, w2 = _projection(module, _first_name(module)), _projection(module, "down_proj")
    options: dict[str, Any] = {"num_experts": w1.shape[0] + 1}
    if getattr(module, "has_bias", False):
        options.update(b1=getattr(module, _first_name(module) + "_bias"), b2=module.down_proj_bias)
    if not getattr(module, "has_post_expert_norm", False):
        return _run(module, hidden_states, w1, w2, top_k_weights, top_k_index, options)

    # The norm comes before the weighted sum, so each slot goes through as a token of its own.
    ids = top_k_index.reshape(-1, 1)
    tokens = hidden_states.repeat_interleave(top_k_index.shape[1], dim=0)
    rows = _run(module, tokens, w1, w2, torch.ones_like(ids, dtype=torch.float32), ids, options)
    rows = module._apply_post_expert_norm(rows, ids[:, 0].clamp(max=w1.shape[0] - 1))
    return (rows.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def gpt_oss_forward(module: Any, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
    return experts_forward(module, hidden_states, router_indices, routing_weights)


def longcat_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | None:
    """Ids past the routed experts return their input, although `gate_up_proj` has matrices for them."""
    routed = module.num_routed_experts
    if routed == 0:
        return None
    options = {"num_experts": module.total_experts, "identity_from": routed}
    w1 = module.gate_up_proj[:routed]
    return _run(module, hidden_states, w1, module.down_proj, top_k_weights, top_k_index, options)


def llama4_experts_forward(
    module: Any, hidden_states: Tensor, ids: Tensor | None = None, weights: Tensor | None = None
) -> Tensor | None:
    if ids is None or weights is None:
        return None
    w1, w2 = module.gate_up_proj.mT, module.down_proj.mT
    return _run(module, hidden_states, w1, w2, weights, ids, {"weight_on_input": True})


def llama4_block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
    """The model runs every expert on every token, scaled by a score that is 0 for all but `top_k` of them."""
    if replacement_of(unwrapped(block.experts)) is None:  # a quantiser has put other experts there
        return None
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    weights, ids = scores.topk(unwrapped(block.router).top_k, dim=1)
    return block.shared_expert(tokens) + block.experts(tokens, ids, weights), logits


def dbrx_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Gate and up are separate parameters, so they take a product each."""
    mlp = module.mlp
    gate, up, down = (w.view(-1, module.ffn_hidden_size, module.hidden_size) for w in (mlp.w1, mlp.v1, mlp.w2))
    moved = operators.permute(_for_weights(hidden_states.flatten(0, -2), gate), top_k_index, len(gate))
    gates, ups = (operators.grouped_gemm(moved.rows, w.mT, moved.counts) for w in (gate, up))
    rows = operators.grouped_gemm(mlp.activation_fn(gates) * ups, down, moved.counts)
    return operators.unpermute(rows, moved.row_map, top_k_weights).view_as(hidden_states).to(hidden_states.dtype)


def fp8_linear_forward(module: Any, input: Tensor) -> Tensor | None:
    """The dense layers of an FP8 checkpoint, as one group of rows or, in DeepSeek-V4, as `n_groups` of them."""
    if module.weight.itemsize > 1:
        return None
    groups = getattr(module, "n_groups", 1)
    weight, scales = module.weight.detach(), module.weight_scale_inv.detach()
    scales = scales.view(groups, -1, scales.shape[1]) if scales.ndim == 2 else scales.expand(groups)
    matrices = QuantizedWeight.from_fp8(weight.view(groups, -1, weight.shape[1]), scales, module.block_size)
    rows = input.reshape(-1, groups, weight.shape[1]).transpose(0, 1)
    counts = torch.full((groups,), rows.shape[1], dtype=torch.int32, device=input.device)
    bias = None if module.bias is None else module.bias.view(groups, -1)
    products = operators.grouped_gemm(rows.flatten(0, 1), matrices.mT, counts, bias=bias)
    return products.unflatten(0, rows.shape[:2]).transpose(0, 1).reshape(*input.shape[:-1], matrices.shape[1])


def _first_name(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def _projection(module: Any, name: str) -> Tensor | QuantizedWeight:
    """[E, outputs, inputs], with no copy."""
    if name + "_blocks" in module._parameters:
        return QuantizedWeight.from_mxfp4(getattr(module, name + "_blocks"), getattr(module, name + "_scales"))
    weight = getattr(module, name)
    if weight.itemsize > 1 or not hasattr(module, name + "_scale_inv"):
        return weight.mT if getattr(module, "is_transposed", False) else weight
    scales = getattr(module, name + "_scale_inv").detach()
    # Gate and up come from separate tensors of the checkpoint, so two grids are right wherever they fit.
    parts = fitting_parts(weight, scales, module.block_size)[-1] if name == "gate_up_proj" else 1
    return wrap_finegrained(weight.detach(), scales, module.block_size, parts)


def _for_weights(x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    """A norm that is kept in float32 can hand float32 tokens to 16-bit experts."""
    if isinstance(weight, Tensor) and x.dtype != weight.dtype and weight.itemsize > 1:
        return x.to(weight.dtype)
    return x


def _run(
    module: Any,
    x: Tensor,
    w1: Tensor | QuantizedWeight,
    w2: Tensor | QuantizedWeight,
    weights: Tensor,
    ids: Tensor,
    options: dict[str, Any],
) -> Tensor:
    activation, interleaved = activation_of(module, w1.shape[1])
    y = operators.experts(_for_weights(x, w1), w1, w2, weights, ids, activation, interleaved=interleaved, **options)
    return y if y.dtype == x.dtype else y.to(x.dtype)
