"""`patch` and `unpatch`, which import transformers only when they are called."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from torch import nn


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by module name. Print it for a summary; use it in a `with` to undo the patch at the end."""

    model: nn.Module = field(repr=False)
    changed: dict[str, str]  # what now runs there
    left: dict[str, str]  # why it runs the model's own code

    def undo(self) -> None:
        unpatch(self.model)

    def __enter__(self) -> PatchReport:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        lines = Counter(
            (verb, re.sub(r"\.\d+\.", ".*.", name), note)
            for verb, notes in (("changed", self.changed), ("left", self.left))
            for name, note in notes.items()
        )
        summary = [f"{verb} {name} ({count}): {note}" for (verb, name, note), count in lines.items()]
        return "\n".join(summary) or "found no mixture-of-experts layers"


def patch(model: nn.Module, *, routers: bool = True) -> PatchReport:
    """Makes a transformers model run its experts with moesaic, in place and without copying a weight.

    An activation or a routing rule is fused only if it gives the results of the model's own code, which runs
    otherwise. `routers=False` leaves every router alone.
    """
    from moesaic.transformers.install import install

    _require_module("patch", model)
    return PatchReport(model, *install(model, routers=routers))


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    from moesaic.transformers.install import uninstall

    _require_module("unpatch", model)
    uninstall(model)


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"moesaic.{function}: model is of type {type(model).__name__}, expected a torch.nn.Module.")
