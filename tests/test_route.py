import pytest
import torch

import moesaic
from helpers import DTYPES, LAYOUTS, assert_same_bits, laid_out, name_of, to, widened
from moesaic import reference
from rules import RULES, check_route

NAN, INF = torch.nan, torch.inf


def route(device, logits, top_k, **options):
    weights, ids = moesaic.route(torch.as_tensor(logits).to(device), top_k, **to(device, options))
    return weights.cpu(), ids.tolist()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("experts", [96, 896])
def test_routing_rule(device, rule, experts):
    check_route(device, RULES[rule](37, experts))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_logits_of_each_dtype(device, dtype):
    check_route(device, {"logits": torch.randn(300, 128).to(dtype), "top_k": 8})


@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top_k"),
    [
        (96, 3, 2, 9),
        (192, 6, 1, 32),
        (256, 8, 4, 8),
        (896, 64, 5, 22),
        (4099, 4099, 40, 33),
        (4100, 2, 1, 7),
        (6, 3, 2, 4),
    ],
)
@pytest.mark.parametrize("biased", [False, True])
def test_any_groups(device, experts, groups, top_groups, top_k, biased):
    inputs = {"logits": torch.randn(5, experts), "top_k": top_k, "groups": groups, "top_groups": top_groups}
    check_route(device, inputs | {"score": "sigmoid", "bias": torch.randn(experts) if biased else None})


@pytest.mark.parametrize("experts", [1, 160, 384, 1025, 4099])
def test_any_number_of_experts(device, experts):
    best = [experts - 1, experts - 2][:experts]
    _, ids = route(device, (torch.arange(experts) / experts).expand(3, -1), len(best))
    assert ids == [best] * 3
    counts = moesaic.permute(None, torch.tensor(ids, device=device), experts).counts.tolist()
    assert counts == [3 * (expert in best) for expert in range(experts)]


@pytest.mark.parametrize("top_k", [1, 6, 22, 33, 64])
def test_any_top_k(device, top_k):
    assert route(device, torch.arange(64)[None] / 8, top_k)[1] == [list(range(63, 63 - top_k, -1))]


@pytest.mark.parametrize("top_groups", [4, 5])
def test_sixteen_groups(device, top_groups):
    options = {"score": "sigmoid", "bias": torch.zeros(256), "groups": 16, "top_groups": top_groups}
    assert route(device, torch.arange(256)[None] / 64, 8, **options)[1] == [list(range(255, 247, -1))]


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_nan_ranks_last(device, score):
    logits = [[NAN] * 8, [NAN, 1, NAN, 2, -INF, NAN, NAN, NAN]]
    weights, ids = route(device, logits, 3, score=score)
    assert ids == [[0, 1, 2], [3, 1, 4]]
    assert weights[0].isnan().all()
    torch.testing.assert_close(weights[1], reference.route(torch.tensor([2, 1, -INF]), 3, score)[0])


def test_nan_bias_ranks_last(device):
    weights, ids = route(device, [[3.0, 2, 1, 0]], 4, score="sigmoid", bias=torch.tensor([NAN, 0, -INF, 0]))
    assert ids == [[1, 3, 2, 0]]
    assert weights.isfinite().all()


def test_negative_logits(device):
    assert route(device, (torch.arange(256)[None] - 256) / 8, 8)[1] == [list(range(255, 247, -1))]


def test_masked_groups_lose_to_negative_values(device):
    bias = torch.tensor([-3, -3, -3, -3, -1, -2, -2.5, -2.5])
    options = {"score": "sigmoid", "renormalize": False, "bias": bias, "groups": 2, "top_groups": 1}
    weights, ids = route(device, torch.zeros(1, 8), 2, **options)
    assert (weights.tolist(), ids) == ([[0.5, 0.5]], [[4, 5]])


def test_bias_keeps_its_precision(device):
    bias = torch.tensor([7.000, 7.004, 7.008, 7.012])
    assert route(device, torch.zeros(1, 4).bfloat16(), 2, score="sigmoid", bias=bias)[1] == [[3, 2]]


def test_zero_scores_give_zero_weights(device):
    weights, ids = route(device, torch.full((1, 4), -200.0), 2, score="sigmoid")
    assert (weights.tolist(), ids) == ([[0, 0]], [[0, 1]])


def test_saturated_scores_still_rank_by_logit(device):
    assert route(device, [[30.0, 50, 40, 20]], 2, score="sigmoid")[1] == [[1, 2]]


def test_ties_go_to_the_lowest_id(device):
    assert route(device, torch.zeros(1, 384).bfloat16(), 6)[1] == [[0, 1, 2, 3, 4, 5]]
    assert route(device, [[1.0, 2, 2, 0, 2]], 2)[1] == [[1, 2]]
    assert route(device, [[-0.0, 0.0, -1]], 2)[1] == [[0, 1]]


def test_given_ids_may_repeat_or_be_absent(device):
    check_route(device, {"logits": torch.randn(2, 4), "top_k": 3, "ids": torch.tensor([[2, -1, 2], [-1, -1, -1]])})


def test_given_id_out_of_range(device):
    inputs = {"logits": torch.zeros(2, 4), "top_k": 2, "ids": torch.tensor([[0, 1], [0, 4]])}
    if device.type == "cpu":
        with pytest.raises(ValueError, match="ids"):
            moesaic.route(**inputs)
    else:
        weights, _ = moesaic.route(**to(device, inputs))
        assert weights[0].tolist() == [0.5, 0.5]
        assert weights[1, 1].isnan()


@pytest.mark.parametrize("columns", [None, 1, 3])
def test_shared_experts(device, columns):
    shared_weights = None if columns is None else torch.rand(5, columns)
    check_route(
        device, {"logits": torch.randn(5, 8), "top_k": 2, "scale": 2.5, "shared": 3, "shared_weights": shared_weights}
    )


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(device, layout):
    inputs = {"logits": torch.randn(4, 40), "bias": torch.randn(40), "expert_scale": torch.rand(40)}
    strided = {name: laid_out(tensor, layout) for name, tensor in inputs.items()}
    for a, b in zip(*(moesaic.route(top_k=2, **to(device, i)) for i in (inputs, strided)), strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("shape", [(0, 4), (4,), (2, 3, 4), (2, 0, 4)])
def test_leading_axes(device, shape):
    check_route(device, {"logits": torch.randn(shape), "top_k": 2})


def test_reference_sparsemixer_on_a_worked_example():
    inputs = widened({"logits": torch.tensor([[10, 9.9, 5, 4.95]]), "top_k": 2})
    weights, ids = reference.route(**inputs, score="sparsemixer", renormalize=False)
    assert ids.tolist() == [[0, 1]]
    torch.testing.assert_close(weights.float(), torch.tensor([[0.524979, 1]]))
