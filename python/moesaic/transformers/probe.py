"""Helpers for finding out what a model's code computes by running it on made-up inputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

Settings = tuple[tuple[str, Any], ...]

_SCALARS = (bool, int, float, str, type(None))


def settings_of(module: object) -> Settings:
    """The plain attributes that a finding rests on. It no longer holds if one of them changes."""
    attributes = getattr(module, "__dict__", {}).items()
    return tuple((name, value) for name, value in attributes if type(value) in _SCALARS and name[0] != "_")


def numbers_named(module: object, *words: str) -> list[float]:
    """The values of the numeric attributes whose names contain one of `words`."""
    named = [value for name, value in settings_of(module) if any(word in name for word in words)]
    return list(dict.fromkeys(float(value) for value in named if type(value) in (int, float)))


@contextmanager
def laboratory() -> Iterator[None]:
    """On the CPU, with random numbers of its own, whatever modes the caller is in."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield
