"""A trainable layer, whose `state_dict` has the names that transformers uses."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from moesaic._ops import check_count
from moesaic.activation import Activation
from moesaic.operators import activate, experts, moe, permute, route, router_logits


class RoutingStats(NamedTuple):
    """What balancing needs to know of one batch."""

    balance_loss: Tensor  # E times the sum over experts of (slots per token) * (mean score share); top_k if even
    z_loss: Tensor  # the mean over tokens of logsumexp(logits) squared
    counts: Tensor  # int32 [E]: the slots that each expert got


def _matrices(*shape: int, **factory: Any) -> nn.Parameter:
    """Initialised as the weight of a `torch.nn.Linear` is."""
    bound = shape[-1] ** -0.5
    return nn.Parameter(torch.empty(shape, **factory).uniform_(-bound, bound))


class _Gate(nn.Module):
    e_score_correction_bias: Tensor | None

    def __init__(self, hidden: int, num_experts: int, selection_bias: bool, **factory: Any) -> None:
        super().__init__()
        self.weight = _matrices(num_experts, hidden, **factory)
        bias = self.weight.new_zeros(num_experts, dtype=torch.float32) if selection_bias else None
        self.register_buffer("e_score_correction_bias", bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the bias in fp32 through `.to(dtype)`, since its updates are too small for 16 bits."""
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)
        moved = self.e_score_correction_bias
        if bias is not None and moved is not None and moved.dtype != bias.dtype:
            self.e_score_correction_bias = bias.to(moved.device)
        return self


class _SharedExperts(nn.Module):
    def __init__(self, hidden: int, width: int, activation: Activation, **factory: Any) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.Linear(hidden, width, bias=False, **factory) if activation.gated else None
        self.up_proj = nn.Linear(hidden, width, bias=False, **factory)
        self.down_proj = nn.Linear(width, hidden, bias=False, **factory)

    def forward(self, x: Tensor) -> Tensor:
        p = self.up_proj(x) if self.gate_proj is None else torch.cat([self.gate_proj(x), self.up_proj(x)], dim=-1)
        return self.down_proj(activate(p, self.activation))


class MoE(nn.Module):
    """A router and its experts.

    Args:
        hidden: H.
        intermediate: I.
        num_experts: E.
        top_k: experts per token.
        activation: a name or an `Activation`.
        expert_bias: gives both projections of each expert a bias.
        selection_bias: adds the buffer `gate.e_score_correction_bias`, which `update_bias` moves.
        shared_experts: adds a dense MLP of this many times I, which sees every token.
        recompute: saves no pre-activations for the backward pass.
        routing: options of `route`, such as `score`, `groups` and `scale`.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation = "swiglu",
        expert_bias: bool = False,
        selection_bias: bool = False,
        shared_experts: int = 0,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **routing: Any,
    ) -> None:
        super().__init__()
        for name, size in (("hidden", hidden), ("intermediate", intermediate), ("num_experts", num_experts)):
            check_count("MoE", name, size, least=1)
        check_count("MoE", "shared_experts", shared_experts)
        route(torch.empty(0, num_experts, device="cpu"), top_k, **routing)  # refuses bad options now
        self.top_k, self.routing, self.recompute = top_k, routing, recompute
        self.activation = Activation.named(activation) if isinstance(activation, str) else activation

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.gate = _Gate(hidden, num_experts, selection_bias, **factory)
        self._first = "gate_up_proj" if self.activation.gated else "up_proj"
        outputs = intermediate * (2 if self.activation.gated else 1)
        self.experts = nn.Module()
        for name, rows, columns in ((self._first, outputs, hidden), ("down_proj", hidden, intermediate)):
            self.experts.register_parameter(name, _matrices(num_experts, rows, columns, **factory))
            bias = nn.Parameter(torch.zeros(num_experts, rows, **factory)) if expert_bias else None
            self.experts.register_parameter(f"{name}_bias", bias)
        width = shared_experts * intermediate
        self.shared_experts = _SharedExperts(hidden, width, self.activation, **factory) if width else None

    def forward(self, x: Tensor, return_stats: bool = False) -> Tensor | tuple[Tensor, RoutingStats]:
        """Returns the output, shaped as `x` [..., H], and with `return_stats` also the batch's `RoutingStats`."""
        names = (self._first, "down_proj", f"{self._first}_bias", "down_proj_bias")
        w1, w2, b1, b2 = (getattr(self.experts, name) for name in names)
        options = {"activation": self.activation, "b1": b1, "b2": b2, "recompute": self.recompute}
        routing = {"top_k": self.top_k, "bias": self.gate.e_score_correction_bias, **self.routing}
        if not return_stats:
            return self._add_shared(x, moe(x, w1, w2, router=self.gate.weight, **routing, **options))
        logits = router_logits(x, self.gate.weight)
        weights, ids = route(logits, **routing)
        y = self._add_shared(x, experts(x, w1, w2, weights, ids, **options))
        return y, self._stats(logits.reshape(-1, logits.shape[-1]), ids.reshape(-1, self.top_k))

    @torch.no_grad()
    def update_bias(self, counts: Tensor, rate: float = 1e-3) -> None:
        """Moves the selection bias by `rate` towards even counts. Sum `counts` over data-parallel ranks first."""
        if self.gate.e_score_correction_bias is None:
            raise ValueError("moesaic.MoE: update_bias needs selection_bias=True.")
        self.gate.e_score_correction_bias += rate * (counts.float().mean() - counts).sign()

    def extra_repr(self) -> str:
        num_experts, hidden, intermediate = self.experts.get_parameter("down_proj").shape
        return f"hidden={hidden}, intermediate={intermediate}, num_experts={num_experts}, top_k={self.top_k}"

    def _add_shared(self, x: Tensor, y: Tensor) -> Tensor:
        return y if self.shared_experts is None else y + self.shared_experts(x)

    def _stats(self, logits: Tensor, ids: Tensor) -> RoutingStats:
        tokens, num_experts = max(logits.shape[0], 1), logits.shape[1]
        counts = permute(None, ids, num_experts).counts
        score = self.routing.get("score")
        if score == "sigmoid":
            log_scores = functional.logsigmoid(logits)
        elif score == "sqrt_softplus":
            log_scores = functional.softplus(logits.clamp(min=-80)).log() / 2
        else:
            log_scores = logits
        shares = log_scores.softmax(-1).sum(0) / tokens
        balance_loss = num_experts * (counts * shares).sum() / tokens
        return RoutingStats(balance_loss, logits.logsumexp(-1).square().sum() / tokens, counts)
