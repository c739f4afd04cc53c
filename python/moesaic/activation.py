"""The function between an expert's two projections."""

import dataclasses
import math
from typing import Any

from moesaic import _native


@dataclasses.dataclass(frozen=True)
class Activation:
    """`min(function(min(gate, gate_limit)), post_limit) * (squash(clamp(up, ±up_limit)) + up_offset)`, in fp32.

    `squash(v)` is `up_beta * tanh(v / up_beta)`. An ungated activation is the first factor alone. `function` is
    "swish" (`v * sigmoid(alpha * v)`), "gelu", "gelu_tanh", "relu2" or "situ"
    (`gate_beta * tanh(v / gate_beta) * sigmoid(v)`). The default is SwiGLU.
    """

    function: str = "swish"
    gated: bool = True
    alpha: float = 1.0
    gate_beta: float = 1.0
    gate_limit: float = math.inf
    post_limit: float = math.inf
    up_limit: float = math.inf
    up_beta: float = math.inf
    up_offset: float = 0.0

    @classmethod
    def named(cls, name: str, **changes: Any) -> "Activation":
        """The activation that operators know as `name`, with `changes` to its fields."""
        return dataclasses.replace(cls(*_native.named_activation(name)), **changes)
