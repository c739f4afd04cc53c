"""Helpers for finding out what a model's code computes by running it on made-up inputs."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moesaic.transformers.replace import original_class

Settings = tuple[tuple[str, Any], ...]

_SCALARS = (bool, int, float, str, type(None))


def settings_of(module: object) -> Settings:
    """The plain attributes that a finding rests on. Training and evaluation are probed separately."""
    return tuple(
        (name, value)
        for name, value in getattr(module, "__dict__", {}).items()
        if type(value) in _SCALARS and name[0] != "_" and name != "training"
    )


def still_has(module: object, settings: Settings) -> bool:
    for name, value in settings:  # noqa: SIM110 (this runs on every call, and a generator takes twice as long)
        if getattr(module, name) != value:
            return False
    return True


def numbers_named(module: object, *words: str) -> list[float]:
    """The values of the numeric attributes whose names contain one of `words`."""
    named = [value for name, value in settings_of(module) if any(word in name for word in words)]
    return list(dict.fromkeys(float(value) for value in named if type(value) in (int, float)))


def stand_in(module: nn.Module, dtype: torch.dtype | None, training: bool) -> Any:
    """The module's own code, without hooks or wrappers, on random tensors of `dtype` or else on none."""

    def random_like(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None or dtype is None else torch.randn(tensor.shape, dtype=torch.float32).to(dtype)

    clone = object.__new__(original_class(module))
    nn.Module.__init__(clone)
    for name, value in vars(module).items():
        if name not in vars(clone) and name != "forward":
            vars(clone)[name] = copy.copy(value) if isinstance(value, list | dict) else value
    vars(clone).update(
        training=training,
        _parameters={name: random_like(tensor) for name, tensor in module._parameters.items()},
        _buffers={name: random_like(tensor) for name, tensor in module._buffers.items()},
        _modules={
            name: stand_in(child, dtype, training)
            for name, child in module.named_children()
            if name != "parametrizations"
        },
    )
    return clone


@contextmanager
def laboratory() -> Iterator[None]:
    """On the CPU, with random numbers of its own, whatever modes the caller is in."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield
