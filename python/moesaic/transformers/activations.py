"""Finds the `moesaic.Activation` that an experts module applies, if there is one.

Attributes only suggest candidates. One is accepted if it gives what the module's own code gives, on inputs from
1e-3 to 1e6 of both signs.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moesaic import reference
from moesaic.activation import Activation
from moesaic.transformers.probe import laboratory, numbers_named, settings_of

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def activation_of(module: Any, width: int) -> tuple[Activation | Callable[[Tensor], Tensor], bool]:
    """What to apply to `width` outputs of the first projection, and whether gate and up are interleaved."""
    if not torch.compiler.is_compiling():
        found = _remembered(module, width)
        return found or (_own_code(module), False)
    fields = _remembered_fields(module, width)
    return (Activation(*fields[1:]), fields[0]) if fields else (_own_code(module), False)


def describe(activation: Activation | Callable[[Tensor], Tensor]) -> str:
    if not isinstance(activation, Activation):
        return "the model's own activation"
    default = dataclasses.asdict(Activation(activation.function, activation.gated))
    options = [f"{name}={value:g}" for name, value in dataclasses.asdict(activation).items() if value != default[name]]
    return ", ".join([f"fused {'gated ' * activation.gated}{activation.function}", *options])


def _own_code(module: Any) -> Callable[[Tensor], Tensor]:
    if not getattr(module, "has_gate", True):
        return module.act_fn
    if hasattr(module, "_apply_gate"):
        return module._apply_gate

    def gate_times_up(rows: Tensor) -> Tensor:
        gate, up = rows.chunk(2, dim=-1)
        return module.act_fn(gate) * up

    return gate_times_up


@torch.compiler.assume_constant_result
def _remembered_fields(module: Any, width: int) -> tuple[Any, ...]:
    """Runs while torch.compile traces, and not in the graph."""
    found = _remembered(module, width)
    return (found[1], *dataclasses.astuple(found[0])) if found else ()


def _remembered(module: Any, width: int) -> tuple[Activation, bool] | None:
    gate, function = getattr(module, "_apply_gate", None), getattr(module, "act_fn", None)
    observed = isinstance(function, nn.Module) and bool(function._forward_hooks or function._forward_pre_hooks)
    key = (getattr(gate, "__func__", gate), function, observed, settings_of(module), settings_of(function))
    memory = vars(module).get("_moesaic_activation")
    if memory is None or memory[0] != key:
        found = None if observed or _has_own_tensors(module) else _recognise(module, width)
        memory = vars(module)["_moesaic_activation"] = key, found
    return memory[1]


def forget(module: nn.Module) -> None:
    vars(module).pop("_moesaic_activation", None)


def _has_own_tensors(module: nn.Module) -> bool:
    """An activation that has parameters can change at any time, and needs its gradients."""
    names = [name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())]
    return any(not name.removeprefix("parametrizations.").startswith(_PROJECTIONS) for name in names)


def _candidates(module: Any) -> Iterator[tuple[Activation, bool]]:
    gated = getattr(module, "has_gate", True)
    functions = [("swish", alpha) for alpha in (1.0, *numbers_named(module, "alpha"), 1.702)]
    functions += [(name, 1.0) for name in ("gelu_tanh", "gelu", "relu2")]
    clamps: list[dict[str, Any]] = [{}]
    for limit in filter(math.isfinite, numbers_named(module, "limit")):
        clamps += [{"gate_limit": limit, "up_limit": limit}, {"post_limit": limit, "up_limit": limit}]
    declared = not getattr(module, "is_concatenated", True)
    layouts = itertools.product((declared, not declared), (0.0, 1.0)) if gated else [(False, 0.0)]
    for (interleaved, offset), (function, alpha), clamp in itertools.product(layouts, functions, clamps):
        yield Activation(function, gated, alpha, up_offset=offset, **clamp), interleaved


def _recognise(module: Any, width: int) -> tuple[Activation, bool] | None:
    with laboratory():
        shape = (max(3, 4096 // width), width)
        magnitudes = 10 ** torch.cat([9 * torch.rand(shape) - 3, 2 * torch.rand(shape) - 1]).double()
        rows = magnitudes * torch.randn_like(magnitudes).sign()
        try:
            expected = _own_code(module)(rows.clone())
        except Exception:  # code that cannot be probed is code that is not recognised
            return None
        for activation, interleaved in _candidates(module):
            actual = reference.activate(rows, activation, interleaved)
            if actual.shape == expected.shape and torch.allclose(actual, expected.double(), rtol=1e-6, atol=1e-7):
                return activation, interleaved
    return None
