"""Offsets past 2^31 elements, and released models at their full size."""

import pytest
import torch

import moesaic
from helpers import assert_same_bits, assert_within_bound, check, gradients, widened
from moesaic import reference
from moesaic.bench import data, harness, models
from moesaic.bench.layer import Layer
from moesaic.bench.machine import Machine

pytestmark = pytest.mark.huge


@pytest.fixture(autouse=True)
def memory_of_the_last_test_is_returned():
    torch.cuda.empty_cache()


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


@pytest.mark.gpu
@pytest.mark.best_backend
@pytest.mark.parametrize("model", models.catalogue().values(), ids=lambda model: model.name)
def test_every_model_at_full_size(device, model):
    tokens = 1024
    settings = harness.Settings(Machine(device), torch.bfloat16, [tokens], [None], ["even"], [], "eager")
    try:
        layer = Layer(model, settings)
    except ValueError as too_large:
        pytest.skip(str(too_large))
    x, (logits, _) = data.random_rows(tokens, model.hidden, settings), layer.random_gate(tokens, "even")
    y, few = layer.ours(x, layer.w1, layer.w2, logits, None), harness.sample(tokens)
    assert harness.relative_error(y[few], layer.exact(x, layer.w1, layer.w2, logits, None)) < harness.TOLERANCE
    assert torch.equal(layer.ours(x[few], layer.w1, layer.w2, logits[few], None), y[few])
    with moesaic.use_backend("portable"):
        assert harness.relative_error(layer.ours(x, layer.w1, layer.w2, logits, None), y) < harness.TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("deepseek-v3", "fp8_block"),
        ("gpt-oss-120b", "mxfp4"),
        ("kimi-k2.5", "int4"),
        ("nemotron-3-ultra-550b-a55b", "nvfp4"),
    ],
)
def test_quantised_model_at_full_size(device, name, weights):
    model, tokens = models.catalogue()[name], 4096

    def matrices(outputs, inputs):
        """Three that take turns."""
        three = moesaic.quantize(torch.randn(3, outputs, inputs, device=device) / inputs**0.5, weights)
        turns = torch.arange(model.experts, device=device) % 3
        return three._map(lambda tensor: tensor.view(torch.uint8)[turns].view(tensor.dtype))

    layer = {
        "w1": matrices(data.first_outputs(model), model.hidden),
        "w2": matrices(model.hidden, model.intermediate),
        "activation": model.activation,
        "interleaved": model.interleaved,
    }
    batch = {
        "x": torch.randn(tokens, model.hidden, device=device).bfloat16(),
        "weights": torch.rand(tokens, model.top_k, device=device),
        "ids": torch.randint(model.experts, (tokens, model.top_k), device=device),
    }
    batch["ids"][-1, 0] = model.experts - 1
    last = {name: tensor[-2:] for name, tensor in batch.items()}
    assert_same_bits(moesaic.experts(**layer, **batch)[-2:], check("experts", device, layer | last))
