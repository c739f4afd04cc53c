import pytest
import torch

import moesaic
from helpers import DTYPES, LAYOUTS, assert_same_bits, assert_within_bound, integers, laid_out, name_of, to

# On a GPU these counts reach each kernel, with and without a split of the depth.
TOKENS = [1, 9, 100, 333, 700, 1500, 3000, 9001]


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("tokens", [0, *TOKENS])
@pytest.mark.parametrize(("hidden", "experts"), [(72, 257), (712, 130), (1096, 36)])
def test_small_integers_are_exact(device, dtype, tokens, hidden, experts):
    x, router, bias = (integers(*shape, dtype=dtype) for shape in ((tokens, hidden), (experts, hidden), (experts,)))
    logits = moesaic.router_logits(x.to(device), router.to(device), bias.to(device))
    assert torch.equal(logits.cpu(), x.float() @ router.float().T + bias)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("router_dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("tokens", [700, 1500])  # the second has enough work for Hopper's own kernel
def test_sums_are_fp32_in_any_layout(device, layout, router_dtype, tokens):
    x, router = torch.randn(tokens, 520).bfloat16(), torch.randn(72, 520).to(router_dtype)
    logits = moesaic.router_logits(*(to(device, laid_out(t, layout)) for t in (x, router)))
    assert_within_bound(logits, x.double() @ router.double().T, x.float() @ router.float().T)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("hidden", "experts"), [(72, 257), (2880, 32), (7168, 256)])
def test_a_token_has_the_same_bits_in_any_batch(device, dtype, hidden, experts):
    x, router = (torch.randn(rows, hidden, dtype=dtype, device=device) for rows in (20_000, experts))
    bias = torch.randn(experts, device=device)
    together = moesaic.router_logits(x, router, bias)
    for tokens in TOKENS:
        assert_same_bits(moesaic.router_logits(x[-tokens:], router, bias), together[-tokens:])
