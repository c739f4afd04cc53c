"""The layers that the benchmark can run, and their names."""

import dataclasses
import difflib
import functools
import math
import tomllib
from importlib import resources

SCORES = ("softmax", "sigmoid", "sqrt_softplus", "sparsemixer")
LAYOUTS = ("concatenated", "interleaved", "transposed", "interleaved-transposed")
STANDARD = ("qwen3-30b", "qwen3-30b-tp4", "qwen3.5-35b", "deepseek-v3-tp8", "gpt-oss-20b", "mixtral", "odd")
LARGEST_SIZE = 2**24


@dataclasses.dataclass(frozen=True)
class Model:
    """One layer of routed experts. Shared experts are dense layers, and are left out."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    family: str = ""
    score: str = "softmax"
    renormalize: bool = True
    selection_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    identity_experts: int = 0
    weight_on_input: bool = False
    activation: str = "swiglu"
    biases: bool = False
    layout: str = "concatenated"

    def __post_init__(self) -> None:
        for field in ("hidden", "intermediate", "experts", "top_k", "groups", "top_groups", "identity_experts"):
            value, least = getattr(self, field), 0 if field == "identity_experts" else 1
            if type(value) is not int or not least <= value <= LARGEST_SIZE:
                raise ValueError(f"{field} is {value!r}, expected a whole number from {least} to {LARGEST_SIZE}")
        if self.router_width % self.groups or self.top_groups > self.groups:
            raise ValueError(
                f"{self.router_width} experts do not form {self.groups} equal groups with {self.top_groups} to keep"
            )
        if self.top_k > (choices := self.router_width // self.groups * self.top_groups):
            raise ValueError(f"top_k is {self.top_k}, but there are only {choices} experts to choose from")
        if self.score not in SCORES:
            raise ValueError(f"score is {self.score!r}, expected one of {', '.join(SCORES)}")
        if type(self.scale) not in (int, float) or not 0 < self.scale < math.inf:
            raise ValueError(f"scale is {self.scale!r}, expected a positive number")
        if type(self.renormalize) is not bool:
            raise ValueError(f"renormalize is {self.renormalize!r}, expected true or false")

    @property
    def router_width(self) -> int:
        return self.experts + self.identity_experts

    @property
    def interleaved(self) -> bool:
        return "interleaved" in self.layout

    @property
    def transposed(self) -> bool:
        return "transposed" in self.layout

    def plain(self) -> "Model":
        """The same sizes with softmax routing and SwiGLU."""
        return Model(self.name, self.hidden, self.intermediate, self.experts, self.top_k)

    def features(self) -> str:
        """In words, how this layer differs from the plain one."""
        words = {
            self.score: self.score != "softmax",
            "selection-bias": self.selection_bias,
            f"{self.top_groups}/{self.groups}-groups": self.groups > 1,
            "identity-experts": self.identity_experts > 0,
            "weight-on-input": self.weight_on_input,
            self.activation: self.activation != "swiglu",
            "biases": self.biases,
            self.layout: self.layout != "concatenated",
        }
        return " ".join(word for word, applies in words.items() if applies)


@functools.cache
def catalogue() -> dict[str, Model]:
    table = tomllib.loads(resources.files("moesaic.bench").joinpath("models.toml").read_text(encoding="utf-8"))
    return {name: Model(name, **fields) for name, fields in table.items()}


def named(name: str) -> list[Model]:
    """The model or the set of models with this name, in any case and with or without its owner."""
    key = name.lower().rpartition("/")[2]
    if key == "standard":
        return [catalogue()[shape].plain() for shape in STANDARD]
    if key in catalogue():
        return [catalogue()[key]]
    similar = difflib.get_close_matches(key, catalogue())
    hint = f"Did you mean {' or '.join(similar)}?" if similar else "`moesaic models` lists the names."
    raise ValueError(f"{name!r} is neither a file, a folder nor a known model. {hint}")
