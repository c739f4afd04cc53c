"""Replaces a module's forward in a way that can be undone.

The module gets a subclass of its own class, under the same name. Unlike a function stored on the instance, that
survives copies, pickling, DataParallel and torch.compile, and `isinstance` and hooks work as before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn

NAME = "moesaic"


def selects_moesaic(config: Any) -> bool:
    return getattr(config, "_experts_implementation", None) == NAME


@dataclass(frozen=True)
class Replacement:
    forward: Callable[..., Any]  # returns None to leave a call to the model's own code
    config: Any  # if given, the replacement applies only while it selects moesaic

    @property
    def active(self) -> bool:
        return self.config is None or selects_moesaic(self.config)


def replacement_of(module: nn.Module) -> Replacement | None:
    return getattr(module, "_moesaic_replacement", None)


def original_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_moesaic_original", type(module))


def can_replace(module: nn.Module) -> bool:
    """False if a wrapper other than accelerate's has captured the present forward, as tensor parallelism does."""
    inner = vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")
    return inner is None or getattr(inner, "__func__", None) is type(module).forward


def replace_forward(module: nn.Module, forward: Callable[..., Any], config: Any = None) -> None:
    vars(module)["_moesaic_replacement"] = Replacement(forward, config)
    _set_class(module, _subclass(original_class(module)))


def restore_forward(module: nn.Module) -> None:
    if vars(module).pop("_moesaic_replacement", None) is not None:
        _set_class(module, original_class(module))


def unwrapped(module: Any) -> Any:
    """The module inside PEFT's wrappers."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    previous = type(module).forward
    module.__class__ = cls
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is previous:
            setattr(module, name, MethodType(cls.forward, module))


@functools.cache
def _subclass(original: Any) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        replacement = replacement_of(self)
        result = replacement.forward(self, *args, **kwargs) if replacement and replacement.active else None
        return original.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (original,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_moesaic_original": original}
    return type(original.__name__, (original,), {**members, "__module__": original.__module__})


def _new_instance(original: Any) -> nn.Module:
    return object.__new__(_subclass(original))
