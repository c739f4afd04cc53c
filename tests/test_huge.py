"""Offsets past 2^31 elements."""

import pytest
import torch

import moesaic
from helpers import assert_within_bound, gradients, widened
from moesaic import reference

pytestmark = pytest.mark.huge


@pytest.mark.best_backend
def test_permute_and_unpermute(device):
    tokens, top_k = 37450, 8
    x = torch.empty(tokens, 7168, dtype=torch.bfloat16, device=device).random_(-100, 100)
    p = moesaic.permute(x, torch.arange(top_k, device=device).expand(tokens, -1), top_k)
    assert p.rows.numel() > 2**31
    assert torch.equal(p.rows[[0, -1]], x[[0, -1]])
    assert torch.equal(moesaic.unpermute(p.rows, p.row_map, torch.full((tokens, top_k), 1 / top_k, device=device)), x)


@pytest.mark.best_backend
@pytest.mark.parametrize("tokens", [1, 200])
def test_last_of_many_large_experts(device, tokens):
    options = {"dtype": torch.bfloat16, "device": device}
    x, w1, w2 = (
        torch.randn(tokens, 4096, **options),
        torch.zeros(257, 2048, 4096, **options),
        torch.randn(1, 4096, 1024, **options) / 32,
    )
    w1[256].normal_(std=1 / 64)
    weights, ids = torch.ones(tokens, 1, device=device), torch.full((tokens, 1), 256, device=device)
    inputs = {"x": x, "w1": w1, "w2": w2.expand(257, -1, -1), "weights": weights, "ids": ids}
    last = inputs | {"w1": w1[256:], "w2": w2, "ids": ids - 256}
    assert_within_bound(moesaic.experts(**inputs), reference.experts(**widened(last)), reference.experts(**last))

    (d_w1,) = gradients(moesaic.experts, inputs, ["w1"]).values()
    assert not any(matrix.any() for matrix in d_w1[:256])
    exact, plain = (gradients(reference.experts, i, ["w1"])["w1"] for i in (widened(last), last))
    assert_within_bound(d_w1[256:], exact, plain, typical=exact.std().item())
