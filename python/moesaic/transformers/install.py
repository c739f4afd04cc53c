"""Walks a model and decides, module by module, what moesaic takes over."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from moesaic.transformers import activations, experts
from moesaic.transformers.replace import (
    NAME,
    can_replace,
    original_class,
    replace_forward,
    replacement_of,
    restore_forward,
    unwrapped,
)
from moesaic.transformers.routers import rule_of

# The experts that bypass transformers' hook. They go by the function, so a subclass that overrides it is left alone.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "dbrx.DbrxExperts": experts.dbrx_forward,
    "llama4.Llama4TextExperts": experts.llama4_experts_forward,
    "longcat_flash.LongcatFlashExperts": experts.longcat_forward,
    "step3p7.Step3p7Experts": experts.experts_forward,
}
_KNOWN_FEATURES = {"has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated"}
_WRAPPED = 'its forward is already wrapped; load the model with experts_implementation="moesaic"'
_SWIZZLED = 'transformers has repacked its weights; load the model with experts_implementation="moesaic"'


def install(model: nn.Module, *, routers: bool = True, config: Any = None) -> tuple[dict[str, str], dict[str, str]]:
    """Returns a note on each module that was changed, and on each that was left.

    With `config`, the changes apply only while it selects moesaic.
    """
    installer = _Installer(config)
    for name, module in model.named_modules():
        if unwrapped(module) is module:
            installer.visit_experts(name, module)
    for name, block in model.named_modules():
        if isinstance(getattr(block, "experts", None), nn.Module) and unwrapped(block) is block:
            installer.visit_block(name, block, routers)
    return installer.changed, installer.left


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        activations.forget(module)
        if "_moesaic_config" in vars(module):
            module.config = vars(module).pop("_moesaic_config")
        replacement = replacement_of(module)
        if replacement is not None and replacement.config is None:
            earlier = vars(module).pop("_moesaic_earlier", None)
            if earlier is None:
                restore_forward(module)
            else:
                replace_forward(module, earlier.forward, earlier.config)


def _forward_owner(module: Any) -> str:
    """For example "dbrx.DbrxExperts", if the module runs the forward of that class of transformers."""
    forward = original_class(module).forward
    match = re.fullmatch(r"transformers\.models\.(\w+)\.\w+", forward.__module__ or "")
    return f"{match[1]}.{forward.__qualname__.removesuffix('.forward')}" if match else ""


def _uses_hook(module: nn.Module) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return "is_concatenated" in vars(module) and "experts_interface" in getattr(code, "co_freevars", ())


def _unknown_features(module: nn.Module) -> str:
    """The hook describes experts by flags, and a later transformers may add one that changes what they compute."""
    flags = {name for name, value in vars(module).items() if value is True and name.startswith(("has_", "is_"))}
    return ", ".join(sorted(flags - _KNOWN_FEATURES))


class _Installer:
    def __init__(self, config: Any) -> None:
        self.config = config
        self.changed: dict[str, str] = {}
        self.left: dict[str, str] = {}

    def visit_experts(self, name: str, module: Any) -> None:
        kind = type(module).__name__
        if _uses_hook(module) and (features := _unknown_features(module)):
            self.left[name] = f"{kind} declares {features}, which moesaic does not know"
            if self.config is not None:  # the hook would call moesaic all the same
                raise NotImplementedError(f"moesaic: {self.left[name]}. Choose another experts_implementation.")
        elif _uses_hook(module):
            if self.config is None:
                self._select(module)
            self.changed[name] = self._describe(module)
        elif kind == "Mxfp4Experts":
            self.changed[name] = self._describe(module)
        elif (forward := _FORWARDS.get(_forward_owner(module))) is not None:
            if kind != "Llama4TextExperts":  # which are of use only with their block
                self._replace(name, module, forward)
        elif kind == "Mxfp4GptOssExperts":
            self.left[name] = _SWIZZLED
        elif (name.endswith("experts") and "shared" not in name) or kind.endswith(("ParallelExperts", "CDMoE")):
            self.left[name] = f"{kind} is not a kind of experts that moesaic knows"

    def visit_block(self, name: str, block: Any, routers: bool) -> None:
        prefix = f"{name}." if name else ""
        if _forward_owner(block) == "llama4.Llama4TextMoe":
            self._visit_llama4(prefix, block)
        router_name = next((child for child in ("gate", "router") if child in block._modules), None)
        if router_name is None:
            return
        router, name = unwrapped(getattr(block, router_name)), prefix + router_name
        if not routers:
            self.left[name] = "routers=False"
        elif not any(changed.startswith(f"{prefix}experts") for changed in self.changed):
            self.left[name] = "its experts were left"
        elif (rule := rule_of(router)) is None:
            self.left[name] = "its routing rule was not recognised"
        else:
            self._replace(name, router, rule, str(rule))

    def _visit_llama4(self, prefix: str, block: Any) -> None:
        module, name = unwrapped(block.experts), f"{prefix}experts"
        if _forward_owner(module) != "llama4.Llama4TextExperts":
            return
        if _forward_owner(unwrapped(block.router)) != "llama4.Llama4Router":
            self.left[name] = "its router is not Llama 4's own"
        elif not self._can_replace(block):
            self.left[name] = _WRAPPED
        elif self._replace(name, module, experts.llama4_experts_forward):
            self._replace(prefix[:-1], block, experts.llama4_block_forward, "runs only the chosen experts")

    @staticmethod
    def _select(module: Any) -> None:
        """The hook reads the module's config on each call, under any wrapper. Other models may share that config."""
        if "_moesaic_config" not in vars(module):
            vars(module)["_moesaic_config"] = module.config
            module.config = copy.copy(module.config)
            module.config._experts_implementation_internal = NAME

    @staticmethod
    def _can_replace(module: nn.Module) -> bool:
        return replacement_of(module) is not None or can_replace(module)

    def _replace(self, name: str, module: nn.Module, forward: Callable[..., Any], note: str | None = None) -> bool:
        if not self._can_replace(module):
            self.left[name] = _WRAPPED
            return False
        earlier = replacement_of(module)
        if self.config is None and earlier is not None and earlier.config is not None:
            vars(module)["_moesaic_earlier"] = earlier
        replace_forward(module, forward, self.config)
        self.changed[name] = note or self._describe(module)
        return True

    @staticmethod
    def _describe(module: Any) -> str:
        """Also probes the activation, which cannot wait for a first call that torch.compile traces."""
        width = experts.width_of(module)
        if width is None:
            return "experts with the model's own activation"
        return f"experts with {activations.describe(activations.activation_of(module, width)[0])}"
