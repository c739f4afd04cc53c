"""Trains a small mixture-of-experts model twice from the same start: with moesaic, and in plain PyTorch.

The task is addition modulo a prime. It takes seconds on a CPU.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import moesaic
from moesaic import reference

PRIME, HIDDEN, EXPERTS, TOP_K, STEPS = 23, 64, 8, 2, 120


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(PRIME, HIDDEN // 2)
        self.layer = moesaic.MoE(HIDDEN, 64, EXPERTS, TOP_K)
        self.head = nn.Linear(HIDDEN, PRIME)


def with_moesaic(layer: moesaic.MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    y, stats = layer(x, return_stats=True)
    return y, stats.balance_loss


def with_pytorch(layer: moesaic.MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    logits = x @ layer.gate.weight.T
    weights, ids = reference.route(logits, TOP_K)
    load = ids.flatten().bincount(minlength=EXPERTS) / len(x)
    y = reference.experts(x, layer.experts.gate_up_proj, layer.experts.down_proj, weights, ids)
    return y, EXPERTS * (load * logits.softmax(-1).mean(0)).sum()


def train(model: Model, run_layer: Callable[[moesaic.MoE, Tensor], tuple[Tensor, Tensor]]) -> list[float]:
    pairs = torch.cartesian_prod(torch.arange(PRIME), torch.arange(PRIME))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(STEPS):
        x = model.embedding(pairs).flatten(1)
        y, balance_loss = run_layer(model.layer, x)
        loss = functional.cross_entropy(model.head(x + y), pairs.sum(1) % PRIME)
        optimizer.zero_grad()
        (loss + 0.01 * balance_loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    model = Model()
    ours, plain = train(copy.deepcopy(model), with_moesaic), train(model, with_pytorch)
    print("step  moesaic  PyTorch")
    for step in (*range(0, STEPS, 20), STEPS - 1):
        print(f"{step:4}  {ours[step]:7.4f}  {plain[step]:7.4f}")
    return ours, plain


if __name__ == "__main__":
    main()
