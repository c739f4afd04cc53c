"""The schema and the outputs of each operator. python/binding/ reads the arguments in this order.

A schema cannot hold structs, so weights, activations and options are spread over several arguments. Outputs are
allocated before C++ has checked the inputs, so the functions here must put up with any sizes. They pass a shape as
`size=`, which PyTorch parses a microsecond sooner than a positional tuple.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moesaic import _native
from moesaic._dispatch import Operator
from moesaic.activation import Activation
from moesaic.quantized import QuantizedWeight

_ACTIVATION = "str activation, float[]? activation_constants, bool interleaved"
_ID_OPTIONS = "int? total_experts, int first_expert, int? identity_from"
_ROUTING = (
    "int top_k, str score, bool renormalize, Tensor? bias, int groups, int? top_groups, float scale, int? group_top, "
    "float eps, Tensor? expert_scale, Tensor? ids, float jitter, int shared, Tensor? shared_weights"
)
_TRAINING = "bool recompute, Tensor? w1_buffer, Tensor? w2_buffer"
_MOST_ROWS = 2**31 - 1 - 2**16
_MOST_EXPERTS = 2**24


def _weights(w: str) -> str:
    tensors = f"Tensor {w}, Tensor? {w}_scales, Tensor? {w}_zeros, Tensor? {w}_global_scales"
    return f"{tensors}, str? {w}_element, int[]? {w}_blocks"


_EXPERTS = (
    f"{_weights('w1')}, {_weights('w2')}, Tensor? b1, Tensor? b2, {_ACTIVATION}, bool weight_on_input, {_ID_OPTIONS}"
)


def spread_weights(w: Tensor | QuantizedWeight) -> tuple[Any, ...]:
    if not isinstance(w, QuantizedWeight):
        return w, None, None, None, None, None
    blocks = (w.parts, w.block_rows, w.block_columns, w.row_offset, w.column_offset, int(w.transposed))
    return w.data, w.scales, w.zeros, w.global_scales, w.element, blocks


def spread_activation(a: str | Activation) -> tuple[Any, ...]:
    if not isinstance(a, Activation):
        return a, None
    limits = (a.gate_limit, a.post_limit, a.up_limit)
    return a.function, (float(a.gated), a.alpha, a.gate_beta, *limits, a.up_beta, a.up_offset)


def _size(tensor: Tensor, axis: int) -> int:
    return tensor.shape[axis] if isinstance(tensor, Tensor) and axis < tensor.ndim else 0


def check_count(op: str, name: str, value: int, least: int = 0, most: int = _MOST_ROWS) -> int:
    """Checks an argument that sizes an output, before that output is allocated."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"moesaic.{op}: {name} is of type {type(value).__name__}, expected an integer.")
    if not least <= value <= most:
        raise ValueError(f"moesaic.{op}: {name} is {value}, expected {least} to {most}.")
    return value


def _like_first(x: Tensor, *_: Any) -> tuple[Tensor]:
    return (torch.empty_like(x) if x.is_contiguous() else x.new_empty(size=x.shape),)


def _route_outputs(logits: Tensor, top_k: int, *options: Any) -> tuple[Tensor, Tensor]:
    ids, _, shared, _ = options[-4:]
    check_count("route", "top_k", top_k, least=1, most=_size(logits if ids is None else ids, 1))
    shape = (_size(logits, 0), top_k + check_count("route", "shared", shared, most=_MOST_EXPERTS))
    return logits.new_empty(size=shape, dtype=torch.float32), logits.new_empty(size=shape, dtype=torch.int32)


def _weights_shape(data: Tensor, element: str | None, blocks: list[int] | None) -> tuple[int, int]:
    """The shape of the matrices that spread weights stand for."""
    rows, columns = _size(data, 1), _size(data, 2) * (2 if element in ("fp4", "int4") else 1)
    return (columns, rows) if blocks and blocks[-1] else (rows, columns)


def _permute_outputs(
    x: Tensor | None,
    ids: Tensor,
    experts: int,
    weights: Tensor | None,
    scales: Tensor | None,
    pad_to: int,
    total: int | None,
    *_: Any,
) -> tuple[Tensor | None, ...]:
    check_count("permute", "num_experts", experts, most=_MOST_EXPERTS)
    if total is not None:  # C++ knows it as num_experts
        check_count("permute", "total_experts", total, least=experts)
    check_count("permute", "pad_to", pad_to, least=1)
    slots = ids.numel()
    # permuted_rows() of the C++ interface, which cannot take the symbolic sizes of torch.compile.
    rows = slots if pad_to == 1 else (slots + torch.sym_min(slots, experts) * (pad_to - 1)) // pad_to * pad_to
    if rows > _MOST_ROWS:
        raise ValueError(f"moesaic.permute: ids and pad_to need {rows} rows, expected at most {_MOST_ROWS}.")
    return (
        None if x is None else x.new_empty(size=(rows, _size(x, 1))),
        None if weights is None else weights.new_empty(rows),
        None if scales is None else scales.new_empty(size=(rows, _size(scales, 1))),
        ids.new_empty(size=ids.shape, dtype=torch.int32),
        ids.new_empty(experts, dtype=torch.int32),
        ids.new_empty(experts + 1, dtype=torch.int32),
    )


def _unpermute_outputs(rows: Tensor, row_map: Tensor, *_: Any) -> tuple[Tensor]:
    return (rows.new_empty(size=(_size(row_map, 0), _size(rows, 1))),)


def _grouped_gemm_outputs(a: Tensor, b: Tensor, *options: Any) -> tuple[Tensor]:
    return (a.new_empty(size=(_size(a, 0), _weights_shape(b, options[3], options[4])[1])),)


def _activate_outputs(p: Tensor, name: str, constants: list[float] | None, *_: Any) -> tuple[Tensor]:
    gated = constants[0] if constants else _native.named_activation(name)[1]
    return (p.new_empty(size=(_size(p, 0), _size(p, 1) // (2 if gated else 1))),)


def _router_logits_outputs(x: Tensor, router: Tensor, *_: Any) -> tuple[Tensor]:
    return (x.new_empty(size=(_size(x, 0), _size(router, 0)), dtype=torch.float32),)


def _experts_training_outputs(x: Tensor, weights: Tensor, ids: Tensor, w1: Tensor, *options: Any) -> tuple[Any, ...]:
    recompute = options[-3]
    return *_like_first(x), None if recompute else x.new_empty(size=(ids.numel(), _weights_shape(w1, *options[3:5])[0]))


def _gradient(of: Tensor, needed: bool) -> Tensor | None:
    """A transposed stack of matrices gets a transposed gradient, which autograd then need not copy."""
    if not needed:
        return None
    if of.ndim == 3 and of.stride(1) == 1 and of.stride(2) != 1:
        return of.new_empty(size=of.mT.shape).mT
    return of.new_empty(size=of.shape)


def _gradients_of(*positions: int) -> Callable[..., tuple[Tensor | None, ...]]:
    """For an operator whose last argument says which of these arguments need a gradient."""
    return lambda *args: tuple(_gradient(args[i], needed) for i, needed in zip(positions, args[-1], strict=True))


_experts_gradients = _gradients_of(0, 1, 3, 9, 15, 16)  # x, weights, w1, w2, b1, b2


def _experts_gradients_beside_buffers(
    w1_buffer: Tensor | None, w2_buffer: Tensor | None, *args: Any
) -> tuple[Any, ...]:
    """C++ then adds to the gradients of the biases too, in fp32."""
    x, weights, _, _, *biases = args[-1]
    *others, d_b1, d_b2 = _experts_gradients(*args[:-1], (x, weights, False, False, *biases))
    return *others, *(None if d is None else torch.zeros_like(d, dtype=torch.float32) for d in (d_b1, d_b2))


def _unpermute_backward_outputs(rows: Tensor, row_map: Tensor, *_: Any) -> tuple[Tensor]:
    return (rows.new_empty(size=row_map.shape, dtype=torch.float32),)


_ROUTER = "Tensor? router, Tensor? router_bias"
_ROUTED_EXPERTS = f"Tensor x, Tensor weights, Tensor ids, {_EXPERTS}"
_PERMUTE = f"Tensor? x, Tensor ids, int num_experts, Tensor? weights, Tensor? scales, int pad_to, {_ID_OPTIONS}"
_PRODUCT = f"Tensor a, {_weights('b')}, Tensor? counts, Tensor? offs, Tensor? bias"

router_logits = Operator("router_logits", f"Tensor x, {_ROUTER}", 1, _router_logits_outputs)
route = Operator("route", f"Tensor logits, {_ROUTING}", 2, _route_outputs)
experts = Operator("experts", f"{_ROUTED_EXPERTS}, {_TRAINING}", 1, _like_first)
moe = Operator("moe", f"Tensor x, Tensor? logits, {_ROUTER}, {_ROUTING}, {_EXPERTS}, {_TRAINING}", 1, _like_first)
permute = Operator("permute", _PERMUTE, 6, _permute_outputs)
unpermute = Operator(
    "unpermute", "Tensor rows, Tensor row_map, Tensor? weights, Tensor? identity", 1, _unpermute_outputs
)
grouped_gemm = Operator("grouped_gemm", _PRODUCT, 1, _grouped_gemm_outputs)
activate = Operator("activate", f"Tensor p, {_ACTIVATION}", 1, _activate_outputs)

_EXPERTS_BACKWARD = f"{_ROUTED_EXPERTS}, Tensor? preactivations, Tensor d_out, bool[] needs"

experts_training = Operator("experts_training", f"{_ROUTED_EXPERTS}, {_TRAINING}", 2, _experts_training_outputs)
experts_backward = Operator("experts_backward", _EXPERTS_BACKWARD, 6, _experts_gradients)
experts_backward_accumulate = Operator(
    "experts_backward_accumulate",
    f"Tensor(a!)? w1_buffer, Tensor(b!)? w2_buffer, {_EXPERTS_BACKWARD}",
    6,
    _experts_gradients_beside_buffers,
)
route_backward = Operator(
    "route_backward", f"Tensor logits, {_ROUTING}, Tensor chosen, Tensor d_weights", 1, _like_first
)
unpermute_backward = Operator(
    "unpermute_backward", "Tensor rows, Tensor row_map, Tensor? identity, Tensor d_out", 1, _unpermute_backward_outputs
)
grouped_gemm_backward = Operator(
    "grouped_gemm_backward", f"{_PRODUCT}, Tensor d_out, bool[] needs", 3, _gradients_of(0, 1, 9)
)
activate_backward = Operator("activate_backward", f"Tensor p, {_ACTIVATION}, Tensor d_out", 1, _like_first)
