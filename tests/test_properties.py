"""Seeded random problems. MOESAIC_TEST_CASES sets how many each test runs on each back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic
from helpers import (
    ACTIVATIONS,
    DTYPES,
    LAYOUTS,
    check,
    check_exact_product,
    check_gradients,
    check_permute,
    integers,
    laid_out,
    make_layer,
    make_product,
    rounds_to_fp8,
)
from moesaic.quantizer import FORMATS
from rules import check_route

# Half the sizes suit the fast paths.
widths = st.integers(1, 40).map(lambda n: 8 * n) | st.integers(1, 150)
token_counts = st.integers(0, 20) | st.integers(0, 300)
layouts = st.sampled_from(LAYOUTS[:3]) | st.sampled_from(LAYOUTS)
dtypes = st.sampled_from(DTYPES)


def seed(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))


def draw_ids(draw, tokens, top_k, experts):
    """Even, hot, or with gaps."""
    low, high = draw(st.sampled_from([(0, experts), (experts - 1, experts), (-1, experts), (-1, 1)]))
    ids = torch.randint(low, high, (tokens, top_k), dtype=draw(st.sampled_from([torch.int32, torch.int64])))
    return laid_out(ids, draw(layouts))


@st.composite
def routings(draw):
    seed(draw)
    groups, group_size = draw(st.integers(1, 9)), draw(st.integers(1, 70))
    top_groups, experts = draw(st.integers(1, groups)), groups * group_size
    options = {
        "top_k": draw(st.integers(1, min(40, top_groups * group_size))),
        "score": draw(st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"])),
        "renormalize": draw(st.booleans()),
        "groups": groups,
        "top_groups": top_groups,
        "scale": draw(st.sampled_from([1, 2.5])),
        "eps": draw(st.sampled_from([0, 1e-3])),
        "shared": draw(st.integers(0, 2)),
    }
    # Many logits tie. The bias keeps its values further apart than any rounding of the scores.
    logits = integers(draw(st.integers(0, 40)), experts, dtype=draw(dtypes), limit=12) / 4
    if draw(st.booleans()):
        options |= {"bias": 4.0 * torch.randperm(experts) - 100, "group_top": 1}
    return options | {"logits": laid_out(logits, draw(layouts))}


@st.composite
def layers(draw, quantised=False):
    seed(draw)
    tokens, local, top_k = draw(token_counts), draw(st.integers(1, 12)), draw(st.integers(1, 5))
    hidden, intermediate = (draw(st.integers(1, 9).map(lambda n: 32 * n) if quantised else widths) for _ in range(2))
    activation = draw(st.sampled_from(ACTIVATIONS))
    inputs = make_layer(tokens, hidden, intermediate, local, draw(dtypes), activation, draw(st.booleans()))
    if quantised:
        name = draw(st.sampled_from(FORMATS))
        inputs |= {w: moesaic.quantize(inputs[w], name) for w in ("w1", "w2")}
    inputs = {name: laid_out(v, draw(layouts)) if torch.is_tensor(v) else v for name, v in inputs.items()}
    first, identities = draw(st.integers(0, 2)), draw(st.integers(0, 2))
    return inputs | {
        "ids": draw_ids(draw, tokens, top_k, first + local + identities),
        "weights": laid_out(torch.rand(tokens, top_k).to(draw(dtypes)), draw(layouts)),
        "interleaved": draw(st.booleans()),
        "weight_on_input": draw(st.booleans()),
        "first_expert": first,
        "num_experts": first + local + identities,
        "identity_from": first + local,
    }


@given(inputs=routings())
def test_route(device, inputs):
    check_route(device, inputs)


@given(data=st.data(), tokens=token_counts, top_k=st.integers(1, 9), experts=st.integers(1, 1100), hidden=widths)
def test_permute(device, data, tokens, top_k, experts, hidden):
    draw = data.draw
    seed(draw)
    x = integers(tokens, hidden, dtype=draw(st.sampled_from([*DTYPES, torch.int8])), limit=100)
    inputs = {"x": laid_out(x, draw(layouts)), "ids": draw_ids(draw, tokens, top_k, experts), "num_experts": experts}
    check_permute(device, inputs | {"weights": torch.rand(tokens, top_k), "pad_to": draw(st.integers(1, 17))})


@pytest.mark.tiles
@given(data=st.data(), counts=st.lists(token_counts, max_size=8), inner=widths, outputs=widths, dtype=dtypes)
def test_grouped_gemm(device, data, counts, inner, outputs, dtype):
    seed(data.draw)
    inputs = make_product(counts, inner, outputs, dtype, spare_rows=data.draw(st.integers(0, 3)))
    check_exact_product(device, {name: laid_out(tensor, data.draw(layouts)) for name, tensor in inputs.items()})


@pytest.mark.tiles
@given(inputs=layers() | layers(quantised=True))
def test_experts(device, inputs):
    # Two roundings to FP8 of a few values can differ by more than twice, so one rounding is the least that counts.
    bound = {"dtype": torch.float8_e4m3fn, "typical": 0.2} if rounds_to_fp8(inputs) else {"typical": 3}
    check("experts", device, inputs, **bound)


@given(inputs=layers())
def test_experts_backward(device, inputs):
    roundings = 3 if inputs["activation"] == "reglu2" else 1  # relu(gate)^2 * up has three rounded factors
    check_gradients("experts", device, inputs, typical=3, roundings=roundings)
