"""`moe` and `experts`."""

import concurrent.futures

import pytest
import torch

import moesaic
from helpers import (
    ACTIVATIONS,
    CUSTOM_ACTIVATION,
    DTYPES,
    LAYOUTS,
    assert_same_bits,
    check,
    guarded,
    integers,
    laid_out,
    make_experts,
    make_layer,
    make_moe,
    name_of,
    to,
    widened,
)
from moesaic import reference
from rules import RULES

# A GPU runs a few tokens in one launch, and more in several.
few_and_many = pytest.mark.parametrize("tokens", [3, 150])


@pytest.mark.tiles
@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "experts", "top_k"),
    [
        (1, 256, 128, 16, 8),
        (8, 64, 64, 4, 4),
        (17, 136, 72, 60, 4),
        (33, 128, 64, 160, 6),
        (64, 72, 200, 8, 2),
        (65, 64, 64, 3, 3),
        (600, 200, 136, 5, 2),
        (5, 128, 704, 4, 2),
        (5, 128, 1856, 4, 2),
        (8192, 16, 16, 8, 8),
        (4, 32, 8, 1025, 22),
        (40, 67, 45, 7, 3),
        (0, 64, 64, 4, 2),
    ],
)
def test_any_size(device, tokens, hidden, intermediate, experts, top_k):
    inputs = make_moe(tokens, hidden, intermediate, experts, top_k)
    for name in ("w1", "w2"):  # NaN follows the weights in memory
        inputs[name] = torch.cat([inputs[name], torch.full_like(inputs[name][:1], torch.nan)])[:-1]
    y = check("moe", device, inputs, typical=0.1 if hidden < 64 else 0)
    with guarded(tokens, hidden, y.dtype, device) as out:
        assert moesaic.moe(**to(device, inputs), out=out) is out
    assert_same_bits(out, y)


@pytest.mark.best_backend
def test_gpt_oss_size(device):
    check("moe", device, make_moe(3, 2880, 2880, 2, 2))


@pytest.mark.parametrize(("hidden", "intermediate", "top_k"), [(0, 8, 2), (8, 0, 2), (8, 8, 0), (1, 1, 1)])
def test_degenerate_sizes(device, hidden, intermediate, top_k):
    check("experts", device, make_experts(3, hidden, intermediate, 4, top_k, biases=True), typical=1)


@few_and_many
@pytest.mark.parametrize("activation", [*ACTIVATIONS, pytest.param(CUSTOM_ACTIVATION, id="custom")])
def test_activation(device, tokens, activation):
    inputs = make_experts(tokens, 128, 136, 3, 2, activation=activation, biases=True)
    check("experts", device, inputs | {"x": 6 * inputs["x"]})  # reaches the limits


@pytest.mark.tiles
@few_and_many
@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("form", ["concatenated", "interleaved", "ungated"])
def test_checkpoint_layout_is_exact(device, tokens, layout, form):
    """Small integers make every step exact, but for one rounding of each expert's output."""
    hidden, intermediate, outputs = 72, 136, 136 if form == "ungated" else 272
    inputs = {
        "x": integers(tokens, hidden) * (torch.rand(tokens, hidden).argsort() < 4),
        "w1": laid_out(integers(3, outputs, hidden), layout),
        "w2": laid_out(integers(3, hidden, intermediate), layout),
        "b1": integers(3, outputs),
        "b2": integers(3, hidden),
        "weights": torch.full((tokens, 1), 0.5),
        "ids": torch.randint(3, (tokens, 1)),
        "activation": "relu2" if form == "ungated" else "reglu2",
        "interleaved": form == "interleaved",
    }
    expected = reference.experts(**widened(inputs)).bfloat16()
    torch.testing.assert_close(moesaic.experts(**to(device, inputs)).cpu(), expected, rtol=0, atol=0)


@pytest.mark.tiles
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("tokens", "size"), [(130, 0.02), (130, 1), (4, 1)])
def test_error_bound(device, dtype, tokens, size):
    inputs = make_moe(tokens, 256, 256, 4, 2, dtype=dtype)
    check("moe", device, inputs | {"x": size * inputs["x"]})


@few_and_many
@pytest.mark.parametrize("rule", RULES)
def test_routing_rule(device, tokens, rule):
    identity = {"identity_from": 24} if rule == "softmax_bias_identity" else {}
    inputs = make_layer(tokens, 64, 32, 24 if identity else 32) | RULES[rule](tokens, 32) | identity
    check("moe", device, inputs | {"weight_on_input": rule == "topk_sigmoid_on_input"})


@few_and_many
def test_shared_experts(device, tokens):
    routing = {"logits": torch.randn(tokens, 6), "top_k": 2, "shared": 2, "shared_weights": torch.rand(tokens, 1)}
    check("moe", device, make_layer(tokens, 64, 32, 8) | routing)


@few_and_many
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_router_in_place_of_logits(device, tokens, dtype):
    router = {"router": (torch.randn(20, 136) / 12).to(dtype), "router_bias": torch.randn(20), "top_k": 3}
    check("moe", device, make_layer(tokens, 136, 32, 20) | router)


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("activation", ["swiglu", lambda p: p[:, :40].sin() * p[:, 40:]], ids=["fused", "callable"])
def test_local_range_and_identity(device, activation, weight_on_input):
    inputs = make_experts(50, 64, 40, 3, 4, biases=True) | {"ids": torch.randint(-1, 10, (50, 4))}
    options = {"first_expert": 2, "num_experts": 10, "identity_from": 8, "weight_on_input": weight_on_input}
    check("experts", device, inputs | options | {"activation": activation})


def test_callable_activation_in_moe(device):
    inputs = make_layer(9, 64, 32, 4, activation="silu") | {"router": torch.randn(4, 64) / 8, "top_k": 2}
    check("moe", device, inputs | {"activation": torch.nn.Mish()})


@pytest.mark.tiles
@pytest.mark.parametrize(("tokens", "top_k"), [(1024, 1), (16, 20)])
def test_hot_expert(device, tokens, top_k):
    check("experts", device, make_experts(tokens, 64, 64, 16, top_k) | {"ids": torch.full((tokens, top_k), 15)})


def test_repeated_id_counts_each_time(device):
    routing = {"ids": torch.tensor([[2, 1, 2]]), "weights": torch.tensor([[0.5, 0.25, 0.25]])}
    check("experts", device, make_layer(1, 64, 64, 4) | routing)


@pytest.mark.parametrize("ids", [[[1, -1], [-1, -1]], [[-1, -1], [-1, -1]]])
def test_minus_one_adds_nothing(device, ids):
    routing = {"ids": torch.tensor(ids), "weights": torch.full((2, 2), 0.5)}
    assert (check("experts", device, make_layer(2, 64, 64, 4, biases=True) | routing)[1] == 0).all()


@few_and_many
@pytest.mark.parametrize(("bad", "local"), [(4, 4), (5, 4), (-2, 4), (2**31 - 1, 4), (2**32, 4), (4, 2)])
def test_invalid_id(device, tokens, bad, local):
    inputs = make_experts(tokens, 64, 64, local, 2) | {"num_experts": 4}
    inputs["ids"][1, 1] = 3
    good = check("experts", device, inputs)
    inputs["ids"][1, 1] = bad
    if device.type == "cpu":
        with pytest.raises(ValueError, match="ids"):
            moesaic.experts(**inputs)
    else:
        y = moesaic.experts(**to(device, inputs)).cpu()
        assert y[1].isnan().all()
        assert_same_bits(y[torch.arange(tokens) != 1], good[torch.arange(tokens) != 1])


@pytest.mark.tiles
@pytest.mark.parametrize("tokens", [8, 150])
def test_padding_rows_reach_no_other_token(device, tokens):
    inputs = to(device, make_moe(tokens, 64, 64, 8, 2))
    outputs = []
    for padding in ([0, 0, 0], [torch.nan, torch.inf, -torch.inf]):
        inputs["x"][-3:] = inputs["logits"][-3:] = torch.tensor(padding, device=device)[:, None]
        outputs.append(moesaic.moe(**inputs)[:-3])
        ids = moesaic.route(inputs["logits"], 2)[1]
        assert ((ids >= 0) & (ids < 8)).all()
        assert (ids[:, 0] != ids[:, 1]).all()
    assert_same_bits(*outputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_large_activation_is_never_clamped(device, dtype):
    x, w1, w2 = torch.zeros(1, 64), torch.zeros(1, 128, 64), torch.zeros(1, 64, 64)
    x[0, 0], w1[0, [0, 64], 0], w2[0, 0, 0] = 1, 300, 2**-10
    y = moesaic.moe(*(t.to(device, dtype) for t in (x, w1, w2)), torch.zeros(1, 1, device=device), 1)[0, 0]
    assert y.item() == pytest.approx(87.9, abs=0.5) or (dtype == torch.float16 and not y.isfinite())


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strided_tokens_and_routing_give_the_same_bits(device, layout):
    for operator, inputs in (
        (moesaic.experts, make_experts(4, 64, 64, 4, 2)),
        (moesaic.moe, make_moe(4, 64, 64, 4, 2)),
    ):
        strided = {name: laid_out(inputs[name], layout) for name in ("x", "ids", "weights", "logits") if name in inputs}
        assert_same_bits(operator(**to(device, inputs | strided)), operator(**to(device, inputs)))


@few_and_many
@pytest.mark.parametrize("layout", LAYOUTS[2:])
def test_strided_weights(device, tokens, layout):
    inputs = make_moe(tokens, 72, 40, 4, 2, biases=True)
    check("moe", device, inputs | {name: laid_out(inputs[name], layout) for name in ("w1", "w2", "b1", "b2")})


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (2, 0)])
def test_leading_axes(device, leading):
    inputs = make_layer(0, 64, 32, 4) | {"x": torch.randn(*leading, 64).bfloat16()}
    logits = torch.randn(*leading, 4)
    y = check("moe", device, inputs | {"logits": logits, "top_k": 2})
    out = torch.empty_like(y, device=device)
    weights, ids = moesaic.route(logits.to(device), 2)
    moesaic.experts(**to(device, inputs), weights=weights, ids=ids, out=out)
    assert_same_bits(out, y)


@few_and_many
def test_out_may_be_x_but_not_overlap_it(device, tokens):
    inputs = to(device, make_moe(tokens, 64, 64, 4, 2))
    memory = torch.cat([inputs["x"], inputs["x"][:1]])
    x = memory[:-1]
    y = moesaic.moe(**inputs | {"x": x})
    assert_same_bits(x, inputs["x"])
    with pytest.raises(ValueError, match="out overlaps x"):
        moesaic.moe(**inputs | {"x": x}, out=memory[1:])
    assert_same_bits(moesaic.moe(**inputs | {"x": x}, out=x), y)


@pytest.mark.parametrize("tokens", [5, 257])
def test_same_bits_every_run(device, tokens):
    inputs = to(device, make_moe(tokens, 128, 128, 16, 8))
    first = moesaic.moe(**inputs)
    assert all(torch.equal(moesaic.moe(**inputs), first) for _ in range(20))


@pytest.mark.parametrize("tokens", [2, 257])
def test_same_bits_with_any_number_of_threads(device, tokens):
    inputs, before = to(device, make_moe(tokens, 520, 264, 4, 2)), torch.get_num_threads()
    first = moesaic.moe(**inputs)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_same_bits(moesaic.moe(**inputs), first)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("batch", [64, 1000])
def test_a_token_does_not_depend_on_its_batch(device, batch):
    inputs = make_moe(batch, 264, 136, 8, 2)
    together = check("moe", device, inputs)
    alone = check("moe", device, inputs | {name: inputs[name][20:28] for name in ("x", "logits")})
    if device.type == "cuda":
        assert_same_bits(alone, together[20:28])


def test_calls_from_several_threads(device):
    layers = [to(device, make_moe(tokens, 64, 64, 8, 2)) for tokens in (1, 7, 40, 300)]
    expected = [moesaic.moe(**inputs) for inputs in layers]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(
            pool.map(lambda inputs: moesaic.moe(**inputs), layers * 5), expected * 5, strict=True
        ):
            assert_same_bits(actual, wanted)


def test_autocast(device):
    inputs = to(device, make_moe(5, 64, 64, 4, 2))
    with torch.autocast(device.type, torch.bfloat16):
        y = moesaic.moe(**inputs | {"x": inputs["x"].float(), "w2": inputs["w2"].float()})
    assert_same_bits(y, moesaic.moe(**inputs))
