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
from moesaic.transformers.probe import Settings, laboratory, numbers_named, settings_of, stand_in, still_has

_OTHER_STEPS = ("gate_up_proj", "up_proj", "down_proj", "post_expert_norm")


@dataclasses.dataclass(frozen=True)
class _Finding:
    """What a probe found, and the code and settings that it found it with."""

    activation: Activation | None
    interleaved: bool
    gate: Any
    function: Any
    settings: Settings
    function_settings: Settings

    def holds_for(self, module: Any) -> bool:
        gate, function = _code_of(module)
        same_code = gate is self.gate and function is self.function
        return same_code and still_has(module, self.settings) and still_has(function, self.function_settings)


def activation_of(module: Any, width: int) -> tuple[Activation | Callable[[Tensor], Tensor], bool]:
    """What to apply to `width` outputs of the first projection, and whether gate and up are interleaved."""
    finding = getattr(module, "_moesaic_activation", None)
    if finding is None or not finding.holds_for(module):
        if torch.compiler.is_compiling():  # which cannot run a probe
            return _own_code(module), False
        finding = vars(module)["_moesaic_activation"] = _probe(module, width)
    function = finding.function
    observed = isinstance(function, nn.Module) and (function._forward_hooks or function._forward_pre_hooks)
    if finding.activation is None or observed:
        return _own_code(module), False
    return finding.activation, finding.interleaved


def forget(module: nn.Module) -> None:
    vars(module).pop("_moesaic_activation", None)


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


def _code_of(module: Any) -> tuple[Any, Any]:
    gate = module.__dict__.get("_apply_gate") or getattr(type(module), "_apply_gate", None)
    return gate, getattr(module, "act_fn", None)


def _probe(module: Any, width: int) -> _Finding:
    gate, function = _code_of(module)
    found = None if _has_own_tensors(module) else _recognise(module, width)
    activation, interleaved = found or (None, False)
    settings = tuple(item for item in settings_of(module) if item[0] != "num_experts")  # which sharding changes
    return _Finding(activation, interleaved, gate, function, settings, settings_of(function))


def _has_own_tensors(module: nn.Module) -> bool:
    """An activation that has parameters can change at any time, and needs its gradients."""
    names = [name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())]
    return any(not name.removeprefix("parametrizations.").startswith(_OTHER_STEPS) for name in names)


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


def _own_results(module: nn.Module, rows: Tensor, training: bool) -> Tensor:
    return _own_code(stand_in(module, None, training))(rows.clone())


def _recognise(module: Any, width: int) -> tuple[Activation, bool] | None:
    with laboratory():
        shape = (max(3, 4096 // width), width)
        magnitudes = 10 ** torch.cat([9 * torch.rand(shape) - 3, 2 * torch.rand(shape) - 1]).double()
        rows = magnitudes * torch.randn_like(magnitudes).sign()
        try:
            expected, in_training = (_own_results(module, rows, training) for training in (False, True))
        except Exception:  # code that cannot be probed is code that is not recognised
            return None
        if not torch.equal(expected, in_training):
            return None
        for activation, interleaved in _candidates(module):
            actual = reference.activate(rows, activation, interleaved)
            if actual.shape == expected.shape and torch.allclose(actual, expected.double(), rtol=1e-6, atol=1e-7):
                return activation, interleaved
    return None
