"""Gradients, against float64 autograd through the reference."""

import pytest
import torch

import moesaic
from helpers import (
    ACTIVATIONS,
    CUSTOM_ACTIVATION,
    DTYPES,
    LAYOUTS,
    assert_same_bits,
    check_gradients,
    every_operator,
    gradients,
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


@pytest.mark.tiles
@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "experts", "top_k"),
    [(3, 64, 64, 8, 2), (300, 136, 72, 3, 2), (100, 264, 200, 40, 4), (40, 67, 45, 7, 3), (0, 64, 64, 4, 2)],
)
def test_any_size(device, tokens, hidden, intermediate, experts, top_k):
    check_gradients("moe", device, make_moe(tokens, hidden, intermediate, experts, top_k, biases=True))


def test_zero_tokens_through_every_operator(device):
    inputs = to(device, make_moe(0, 64, 32, 4, 2))
    assert every_operator(**inputs).shape == (3, 0, 64)
    for name, gradient in gradients(every_operator, inputs).items():
        assert_same_bits(gradient, torch.zeros_like(inputs[name]))
    check_gradients("moe", device, make_moe(4, 64, 32, 4, 2))


@pytest.mark.parametrize(("hidden", "intermediate", "top_k"), [(0, 8, 2), (8, 0, 2), (8, 8, 0), (1, 1, 1)])
def test_degenerate_sizes(device, hidden, intermediate, top_k):
    check_gradients("experts", device, make_experts(9, hidden, intermediate, 4, top_k, torch.float32, biases=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("form", ["concatenated", "interleaved", "ungated"])
def test_checkpoint_layout(device, dtype, layout, form):
    inputs = make_experts(70, 72, 40, 3, 2, dtype, activation="gelu" if form == "ungated" else "swiglu", biases=True)
    inputs |= {name: laid_out(inputs[name], layout) for name in ("w1", "w2")}
    check_gradients("experts", device, inputs | {"interleaved": form == "interleaved"})


@pytest.mark.parametrize("activation", [*ACTIVATIONS, pytest.param(CUSTOM_ACTIVATION, id="custom")])
def test_activation(device, activation):
    p = torch.cat([8 * torch.randn(20, 74), torch.tensor([[0.0], [-300], [300]]).expand(-1, 74)])
    inputs = {"p": p, "activation": activation}
    expected = gradients(reference.activate, widened(inputs))["p"].float()
    torch.testing.assert_close(
        gradients(moesaic.activate, to(device, inputs))["p"].cpu(), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(("p", "expected"), [([2.0, -3.0], [-12, 4]), ([2.0, 3.5], [12, 0]), ([2.5, 3.0], [0, 4])])
def test_limit_passes_the_gradient_at_its_bound(device, p, expected):
    """In closed form, because torch.clamp's gradient at its bound differs between versions."""
    inputs = {
        "p": torch.tensor([p], device=device),
        "activation": moesaic.Activation("relu2", gate_limit=2, up_limit=3),
    }
    assert gradients(moesaic.activate, inputs, d_out=torch.ones(1, 1))["p"].tolist() == [expected]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_rule(device, rule, renormalize):
    inputs = RULES[rule](37, 96) | {"renormalize": renormalize, "shared": 2, "shared_weights": torch.rand(37, 1)}
    check_route_gradients(device, inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"eps": 0.3},
        {"ids": torch.tensor([[2, -1, 2]] * 3 + [[-1, -1, -1]])},
        {"score": "sparsemixer", "jitter": 2.0, "expert_scale": torch.linspace(1, 2, 5)},
        {"logits": torch.tensor([[1, -torch.inf, 2, 0, -torch.inf]]), "renormalize": False},
    ],
)
def test_routing_option(device, options):
    check_route_gradients(device, {"logits": torch.randn(4, 5), "top_k": 3} | options)


def check_route_gradients(device, inputs):
    actual = gradients(lambda **i: moesaic.route(**i)[0], to(device, inputs))
    for name, expected in gradients(lambda **i: reference.route(**i)[0], widened(inputs)).items():
        torch.testing.assert_close(actual[name].cpu(), expected.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
def test_zero_scores_have_zero_gradients(device, score):
    inputs = {"logits": torch.full((1, 4), -200.0, device=device), "top_k": 2, "score": score}
    assert (gradients(lambda **i: moesaic.route(**i)[0], inputs)["logits"] == 0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_router(device, dtype):
    router = {"router": (torch.randn(8, 64) / 8).to(dtype), "router_bias": torch.randn(8), "top_k": 3}
    check_gradients("moe", device, make_layer(50, 64, 32, 8) | router)


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("activation", ["swiglu", lambda p: p[:, :40].sin() * p[:, 40:]], ids=["fused", "callable"])
def test_local_range_and_identity(device, activation, weight_on_input):
    inputs = make_experts(50, 64, 40, 3, 4, biases=True) | {"ids": torch.randint(-1, 10, (50, 4))}
    inputs["weights"][::3, 0] = 0
    options = {"first_expert": 2, "num_experts": 10, "identity_from": 8, "weight_on_input": weight_on_input}
    d_weights = check_gradients("experts", device, inputs | options | {"activation": activation})["weights"]
    assert (d_weights[(inputs["ids"] < 2) | ((inputs["ids"] >= 5) & (inputs["ids"] < 8))] == 0).all()


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("name", ["x", "weights", "w1", "w2", "b1", "b2"])
def test_one_gradient_alone(device, name, weight_on_input):
    inputs = to(device, make_experts(20, 64, 32, 3, 2, biases=True)) | {"weight_on_input": weight_on_input}
    assert_same_bits(gradients(moesaic.experts, inputs, [name])[name], gradients(moesaic.experts, inputs)[name])


@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"weight_on_input": True}])
def test_recompute_gives_the_same_bits(device, options):
    inputs = to(device, make_moe(70, 64, 40, 4, 2, biases=True)) | options
    recomputed = gradients(moesaic.moe, inputs | {"recompute": True})
    for name, expected in gradients(moesaic.moe, inputs).items():
        assert_same_bits(recomputed[name], expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_saves_only_x_preactivations_and_routing(recompute):
    tokens, hidden, intermediate, top_k = 16, 1536, 256, 8
    inputs, saved = make_moe(tokens, hidden, intermediate, 8, top_k), {}
    weights = {inputs[name].requires_grad_().data_ptr() for name in ("w1", "w2")}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        moesaic.moe(**inputs, recompute=recompute)
    needed = 2 * tokens * hidden + (0 if recompute else 4 * tokens * top_k * intermediate)
    assert needed <= sum(t.nbytes for address, t in saved.items() if address not in weights) <= 1.05 * needed


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_accumulates_into_fp32_buffers(device, layout):
    inputs = make_experts(70, 72, 40, 4, 2, biases=True) | {"ids": torch.randint(3, (70, 2))}
    buffers = [laid_out(torch.full(inputs[name].shape, 3.0), layout).to(device) for name in ("w1", "w2")]
    expected = gradients(moesaic.experts, to(device, inputs))
    for _ in range(2):
        actual = gradients(moesaic.experts, to(device, inputs) | {"grad_buffers": buffers})
    for name, buffer in zip(("w1", "w2"), buffers, strict=True):
        assert (actual.pop(name) == 0).all()
        assert (buffer[3] == 3).all()
        torch.testing.assert_close((buffer - 3) / 2, expected[name].float(), rtol=2**-8, atol=1e-5)
        assert not torch.equal((buffer - 3) / 2, expected[name].float())
    for name, gradient in actual.items():
        assert_same_bits(gradient, expected[name])


@pytest.mark.parametrize("quantization", ["fp8_block", "mxfp4", "int4"])
def test_frozen_quantised_experts(device, quantization):
    inputs = make_moe(40, 256, 128, 4, 2)
    inputs |= {name: moesaic.quantize(inputs[name], quantization) for name in ("w1", "w2")}
    assert set(check_gradients("moe", device, inputs)) == {"x", "logits"}


def test_quantised_weights_that_are_not_frozen():
    inputs = make_moe(4, 32, 32, 4, 2)
    inputs["w2"] = moesaic.quantize(inputs["w2"], "int8")
    inputs["w2"].scales.requires_grad_()
    with pytest.raises(NotImplementedError, match="w2 is quantised"):
        moesaic.moe(**inputs).sum().backward()


@pytest.mark.tiles
@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize(
    ("counts", "inner", "outputs"),
    [([3, 0, 17, 1, 0], 16, 16), ([3, 7], 16, 16), ([64, 65, 0, 700, 129], 200, 328), ([5, 40], 37, 19), ([0], 8, 8)],
)
def test_grouped_gemm_is_exact(device, layout, counts, inner, outputs):
    """Empty groups get zeros, and the NaN in the rows past the last group goes nowhere."""
    a, d_out = (integers(sum(counts) + 6, width) for width in (inner, outputs))
    a[-6:] = d_out[-6:] = torch.nan
    b, bias = laid_out(integers(len(counts), inner, outputs), layout), integers(len(counts), outputs)
    inputs = {"a": a, "b": b, "bias": bias, "counts": torch.tensor(counts)}
    actual = gradients(moesaic.grouped_gemm, to(device, inputs), d_out=d_out)
    for name, expected in gradients(reference.grouped_gemm, widened(inputs), d_out=d_out).items():
        torch.testing.assert_close(actual[name].cpu(), expected.bfloat16(), rtol=0, atol=0)


def test_permute_and_unpermute(device):
    def round_trip(operators):
        def run(x, ids, weights, scales, factors):
            p = operators.permute(x, ids, 4, weights, scales, pad_to=4, total_experts=6, identity_from=5)
            return operators.unpermute(p.rows * p.weights[:, None] * p.scales, p.row_map, factors, identity=x)

        return run

    inputs = {"x": torch.randn(30, 24), "ids": torch.randint(-1, 6, (30, 3)), "scales": torch.rand(30, 1)}
    inputs |= {"weights": torch.rand(30, 3), "factors": torch.rand(30, 3)}
    actual = gradients(round_trip(moesaic), to(device, inputs))
    for name, expected in gradients(round_trip(reference), widened(inputs)).items():
        torch.testing.assert_close(actual[name].cpu(), expected.float())


def test_row_that_two_slots_name_has_no_gradient(device):
    inputs = to(device, {"rows": torch.ones(2, 8), "row_map": torch.tensor([[0, 1], [1, -1]])})
    if device.type == "cpu":
        with pytest.raises(ValueError, match="row_map"):
            gradients(moesaic.unpermute, inputs)
    else:
        assert gradients(moesaic.unpermute, inputs)["rows"].isnan().all(dim=1).tolist() == [False, True]


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "broadcast"])
def test_strided_incoming_gradient(device, layout):
    inputs, d_out = make_moe(4, 64, 64, 4, 2, biases=True), torch.randn(4, 64).bfloat16()
    d_out = d_out[:1, :1].expand(4, 64) if layout == "broadcast" else laid_out(d_out, layout)
    actual = gradients(moesaic.moe, to(device, inputs), d_out=d_out)
    for name, expected in gradients(moesaic.moe, to(device, inputs), d_out=d_out.contiguous()).items():
        torch.testing.assert_close(actual[name], expected, rtol=2**-7, atol=2**-7)


def test_same_bits_every_run_and_with_any_number_of_threads(device):
    inputs, threads = to(device, make_moe(257, 128, 128, 16, 8, biases=True)), torch.get_num_threads()
    first = gradients(moesaic.moe, inputs)
    try:
        for run in range(20):
            torch.set_num_threads({0: 1, 1: 3}.get(run, threads))
            assert all(torch.equal(d, first[name]) for name, d in gradients(moesaic.moe, inputs).items())
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: moesaic.moe(**make_moe(4, 8, 8, 4, 2, torch.float32) | {"x": x}),
        lambda x: moesaic.route(x, 2)[0],
        lambda x: moesaic.activate(x, "swiglu"),
        lambda x: moesaic.grouped_gemm(x, x.view(1, 8, 4), torch.tensor([4])),
        lambda x: moesaic.unpermute(x, torch.arange(4)[:, None], x[:, :1]),
    ],
)
def test_second_derivative_raises(function):
    x = torch.randn(4, 8, requires_grad=True)
    (d_x,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        d_x.sum().backward()


def test_second_derivative_raises_with_gradient_buffers():
    inputs = make_moe(4, 8, 8, 4, 2, torch.float32)
    y = moesaic.moe(
        **inputs | {"w1": inputs["w1"].requires_grad_()},
        grad_buffers=[torch.zeros(inputs[w].shape) for w in ("w1", "w2")],
    )
    with pytest.raises(NotImplementedError, match="no gradient"):
        torch.autograd.grad(y.sum(), inputs["w1"], create_graph=True)


def test_forward_mode_raises():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        moesaic.activate(torch.autograd.forward_ad.make_dual(torch.ones(1, 2), torch.ones(1, 2)), "swiglu")
