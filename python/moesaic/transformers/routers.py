"""Finds the options of `moesaic.route` that a router module stands for, if there are any.

Attributes only suggest candidates. The router's own code runs on a stand-in with random weights and biases, and a
candidate is accepted if it gives the same logits, the same experts and the same weights, in the same dtypes. The
logits stay the work of PyTorch, so they keep their bits.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from moesaic import operators, reference
from moesaic.transformers.probe import Settings, laboratory, numbers_named, settings_of, stand_in, still_has
from moesaic.transformers.replace import original_class

_BIAS = "e_score_correction_bias"
_TOKENS_EACH = 12
# Logits about these values tell the scores apart, and the small sums of the last two show an epsilon in the divisor.
_LOGIT_MEANS = (0.0, -2.0, -14.0, -46.0)
# The second makes every biased score negative, which shows a group that is masked by 0 and not by -inf.
_BIAS_MEANS = (0.0, -3.0)


@dataclass(frozen=True)
class Rule:
    """Called in place of a router's forward."""

    options: dict[str, Any]  # of moesaic.route
    bias: str | None  # where the selection bias is: "attribute", "argument" or "statics"
    order: tuple[int, int, int]  # for each output, whether it is the logits (0), the weights (1) or the ids (2)
    child: str | None = None  # the linear layer that makes the logits, if the router does not own the matrix
    product_in_float32: bool = False
    logits_in_float32: bool = False
    weights_like: str = "float32"  # or "logits" or "input"
    settings: Settings = ()
    in_training: bool = False

    def __call__(self, router: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs or (router.training and not self.in_training) or torch.is_autocast_enabled(hidden_states.device.type):
            return None
        return self.apply(operators.route, router, hidden_states, args) if still_has(router, self.settings) else None

    def apply(self, route: Any, router: Any, hidden_states: Tensor, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
        logits = self.logits(router, hidden_states.flatten(0, -2))
        weights, ids = route(logits, bias=self.selection_bias(router, args, logits), **self.options)
        if self.weights_like != "float32":
            weights = weights.to(logits.dtype if self.weights_like == "logits" else hidden_states.dtype)
        outputs = logits, weights, ids.long()
        return outputs[self.order[0]], outputs[self.order[1]], outputs[self.order[2]]

    def logits(self, router: Any, tokens: Tensor) -> Tensor:
        if self.child is not None:
            linear = getattr(router, self.child)
            logits = linear(tokens.to(linear.weight.dtype))
        else:
            weight, bias = router.weight, getattr(router, "bias", None)
            if self.product_in_float32:
                weight, bias = weight.float(), None if bias is None else bias.float()
            logits = nn.functional.linear(tokens.to(weight.dtype), weight, bias)
        return logits.float() if self.logits_in_float32 else logits

    def selection_bias(self, router: Any, args: tuple[Any, ...], logits: Tensor) -> Tensor | None:
        if self.bias == "statics":  # ERNIE's module that adds the bias
            return router.moe_statics(logits.new_zeros(logits.shape[1])).flatten()
        if self.bias == "argument":
            return args[0]
        return getattr(router, _BIAS) if self.bias else None

    def __str__(self) -> str:
        defaults = inspect.signature(reference.route).parameters
        chosen = [f"{name}={value}" for name, value in self.options.items() if value != defaults[name].default]
        notes = ["selection bias"] * bool(self.bias) + ["not in training"] * (not self.in_training)
        return f"fused router: {', '.join(chosen + notes)}"


_found: dict[Any, Rule | None] = {}


def rule_of(router: nn.Module) -> Rule | None:
    """The layers of a model have routers alike, so only the first is probed."""
    modules = [(name, original_class(module), settings_of(module)) for name, module in router.named_modules()]
    key = (original_class(router).forward, *modules, *((name, t.shape) for name, t in _tensors(router)))
    if key not in _found:
        with laboratory():
            try:
                _found[key] = _recognise(router)
            except Exception:  # code that cannot be probed is code that is not recognised
                _found[key] = None
    return _found[key]


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _state(module: nn.Module) -> tuple[Any, ...]:
    """Changes if a call leaves something behind, such as a count of each expert's tokens."""
    return settings_of(module), set(vars(module)), [tensor.double().sum().item() for _, tensor in _tensors(module)]


class _Trial:
    """One call of the router's own code."""

    def __init__(
        self,
        router: nn.Module,
        *,
        tokens: torch.dtype = torch.float32,
        weights: torch.dtype = torch.float32,
        bias_mean: float = 0.0,
        gain: float = 1.0,
        training: bool = False,
    ) -> None:
        self.router = stand_in(router, weights, training)
        (matrix,) = (tensor for name, tensor in _tensors(self.router) if name.endswith("weight"))
        experts, width = matrix.shape
        matrix.mul_(1.5 / width**0.5)[:, 0] = 1
        x = torch.randn(len(_LOGIT_MEANS) * _TOKENS_EACH, width, dtype=torch.float32)
        x[:, 0] = torch.tensor(_LOGIT_MEANS).repeat_interleave(_TOKENS_EACH)
        self.x = (gain * x).to(tokens)
        extra_arguments = len(inspect.signature(self.router.forward).parameters) - 1
        self.args = tuple(torch.randn(experts, dtype=torch.float32) for _ in range(extra_arguments))
        for bias in (*self.args, *(tensor for name, tensor in _tensors(self.router) if name.endswith(_BIAS))):
            bias.mul_(0.2).add_(bias_mean)

        before = _state(self.router)
        try:
            self.expected = self.router(self.x.clone(), *self.args)
        except ValueError:  # it unpacks a batch axis
            self.expected = self.router(self.x[None].clone(), *self.args)
        self.stateless = _state(self.router) == before

    def run(self, rule: Rule) -> list[tuple[Tensor, Tensor]]:
        """The logits, weights and ids, each as the rule gives it and as the router did."""
        outputs = list(zip(rule.apply(_route_in_float32, self.router, self.x, self.args), self.expected, strict=True))
        return [outputs[rule.order.index(kind)] for kind in range(3)]

    def same_routing(self, rule: Rule) -> bool:
        logits, weights, ids = self.run(rule)
        if not (self.stateless and logits[0].shape == logits[1].shape and torch.equal(*logits)):
            return False
        (our_ids, ours), (their_ids, theirs) = ids[0].sort(), ids[1].sort()
        our_weights, their_weights = weights[0].gather(1, ours), weights[1].gather(1, theirs)
        return torch.equal(our_ids, their_ids) and torch.allclose(our_weights, their_weights, rtol=1e-4, atol=1e-30)

    def same_precision(self, rule: Rule) -> bool:
        """Scores of 16 bits tie too often for the choices to be compared."""
        outputs = self.run(rule)
        return all(ours.dtype == theirs.dtype for ours, theirs in outputs) and torch.equal(*outputs[0])


def _route_in_float32(logits: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    weights, ids = reference.route(logits.float(), **options)
    return weights.float(), ids


def _candidates(router: Any, trial: _Trial) -> Iterator[Rule]:
    top_k = router.top_k
    order = (2, 1, 0) if not trial.expected[0].is_floating_point() else (0, 1, 2)
    child = next((name for name, module in router.named_children() if isinstance(module, nn.Linear)), None)
    places = {"attribute": hasattr(router, _BIAS), "argument": trial.args, "statics": hasattr(router, "moe_statics")}
    biases = [*(place for place, present in places.items() if present), None]
    groupings: list[dict[str, Any]] = [{}]
    if (getattr(router, "num_group", None) or 1) > 1:
        groups = {"groups": router.num_group, "top_groups": router.topk_group}
        groupings = [{**groups, "group_top": 2}, {**groups, "group_top": 1}, {}]
    divisors = [{"eps": 0.0}, {"eps": 1e-20}, {"renormalize": False}, {"eps": 1e-6}]
    scales = [*numbers_named(router, "scal"), 1.0, 1 / top_k]
    scores = ("softmax", "sigmoid", "sqrt_softplus")
    for bias, score, grouping, divisor, scale in itertools.product(biases, scores, groupings, divisors, scales):
        yield Rule({"top_k": top_k, "score": score, **grouping, **divisor, "scale": scale}, bias, order, child)
    for jitter in numbers_named(router, "router_jitter"):
        yield Rule({"top_k": top_k, "score": "sparsemixer", "renormalize": False, "jitter": jitter}, None, order, child)


def _recognise(router: nn.Module) -> Rule | None:
    trials = [_Trial(router, bias_mean=mean) for mean in _BIAS_MEANS]
    rule = next((rule for rule in _candidates(router, trials[0]) if all(t.same_routing(rule) for t in trials)), None)
    if rule is None:
        return None

    trials = [_Trial(router, tokens=torch.bfloat16, weights=torch.bfloat16, gain=gain) for gain in (1.0, -100.0)]
    with contextlib.suppress(RuntimeError):  # not every router can be kept in float32 in a 16-bit model
        trials.append(_Trial(router, tokens=torch.bfloat16))
    for product, logits, weights in itertools.product((False, True), (False, True), ("float32", "logits", "input")):
        rule = replace(rule, product_in_float32=product, logits_in_float32=logits, weights_like=weights)
        if all(trial.same_precision(rule) for trial in trials):
            in_training = _Trial(router, training=True).same_routing(rule)
            return replace(rule, settings=settings_of(router), in_training=in_training)
    return None
