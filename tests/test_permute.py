import pytest
import torch

import moesaic
from helpers import DTYPES, LAYOUTS, assert_same_bits, check, check_permute, guarded, integers, laid_out, name_of
from moesaic import reference


def test_worked_example(device):
    x, ids = torch.tensor([[1.0], [2], [3]]), torch.tensor([[1, -1], [0, 1], [-1, -1]])
    p = check_permute(device, {"x": x, "ids": ids, "num_experts": 2, "pad_to": 4})
    assert p.offsets.tolist() == [0, 4, 8]
    assert p.row_map.tolist() == [[4, -1], [0, 5], [-1, -1]]
    assert p.rows[:8, 0].tolist() == [2, 0, 0, 0, 1, 2, 0, 0]


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "hidden", "pad_to"),
    [
        (0, 2, 4, 64, 8),
        (1, 1, 1, 1, 1),
        (3, 16, 32, 3584, 1),
        (77, 6, 160, 40, 128),
        (33, 33, 4099, 7, 3),
        (5000, 8, 128, 16, 1),
        (3000, 3, 1500, 8, 16),
        (9, 0, 4, 8, 4),
    ],
)
def test_any_size(device, tokens, top_k, experts, hidden, pad_to):
    inputs = {
        "x": torch.randn(tokens, hidden).bfloat16(),
        "ids": torch.randint(-1, experts, (tokens, top_k), dtype=torch.int32),
        "weights": torch.randn(tokens, top_k),
    }
    check_permute(device, inputs | {"num_experts": experts, "pad_to": pad_to})


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.int8, torch.int64, torch.bool], ids=name_of)
def test_rows_of_any_dtype(device, dtype):
    check_permute(
        device, {"x": integers(9, 5, dtype=dtype, limit=99), "ids": torch.randint(4, (9, 2)), "num_experts": 4}
    )


def test_fp8_travels_with_its_scales(device):
    codes, scales, ids = torch.randint(256, (9, 256), dtype=torch.uint8), torch.rand(9, 2), torch.randint(4, (9, 2))
    expected = reference.permute(codes, ids, 4, scales=scales)
    p = moesaic.permute(codes.view(torch.float8_e4m3fn).to(device), ids.to(device), 4, scales=scales.to(device))
    assert_same_bits(p.rows, expected.rows.view(torch.float8_e4m3fn))
    assert_same_bits(p.scales, expected.scales)


def test_maps_only(device):
    inputs = {"x": None, "ids": torch.randint(4, (9, 2)), "num_experts": 4, "weights": torch.rand(9, 2).bfloat16()}
    check_permute(device, inputs)


def test_hot_expert(device):
    p = check_permute(device, {"x": torch.randn(1024, 8), "ids": torch.full((1024, 1), 15), "num_experts": 16})
    assert p.counts.tolist() == [0] * 15 + [1024]


def test_repeated_id_counts_each_time(device):
    assert moesaic.permute(None, torch.tensor([[2, 1, 2]], device=device), 4).counts.tolist() == [0, 1, 2, 0]


def test_local_range_and_identity(device):
    inputs = {"x": torch.randn(40, 8), "ids": torch.randint(-1, 12, (40, 3)), "num_experts": 3}
    p = check_permute(device, inputs | {"first_expert": 2, "total_experts": 12, "identity_from": 9})
    check("unpermute", device, {"rows": p.rows.cpu(), "row_map": p.row_map.cpu(), "identity": inputs["x"]})


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(device, layout):
    inputs = {"x": torch.randn(4, 24).half(), "ids": torch.randint(4, (4, 2)), "weights": torch.rand(4, 2)}
    inputs = {name: laid_out(tensor, layout) for name, tensor in inputs.items()}
    p = check_permute(device, inputs | {"num_experts": 4})
    rows, row_map = laid_out(p.rows.cpu(), layout), laid_out(p.row_map.cpu(), layout)
    check("unpermute", device, {"rows": rows, "row_map": row_map, "weights": inputs["weights"]})


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("tokens", "top_k", "hidden"), [(3, 16, 3584), (3, 2, 2880), (130, 4, 13), (0, 2, 64)])
def test_round_trip_is_exact(device, dtype, tokens, top_k, hidden):
    x = integers(tokens, hidden, dtype=dtype, limit=100).to(device)
    p = moesaic.permute(x, torch.randint(32, (tokens, top_k)).to(device), 32, pad_to=8)
    with guarded(tokens, hidden, dtype, device) as out:
        moesaic.unpermute(p.rows, p.row_map, torch.full((tokens, top_k), 1 / top_k, device=device), out=out)
    assert torch.equal(out, x)


def test_sum_is_in_fp32(device):
    rows = torch.tensor([[256], [1], [1], [-256]], dtype=torch.bfloat16, device=device).repeat(1, 8)
    assert (moesaic.unpermute(rows, torch.arange(4, device=device)[None]) == 2).all()


def test_absent_slot_adds_nothing(device):
    rows = torch.tensor([[torch.nan] * 8, [2] * 8], device=device)
    row_map = torch.tensor([[1, -1], [-1, -1]], device=device)
    y = moesaic.unpermute(rows, row_map, torch.tensor([[0.5, torch.nan], [torch.inf, 1]], device=device))
    assert y.tolist() == [[1] * 8, [0] * 8]


@pytest.mark.parametrize("bad", [4, -2, 2**31 - 1, 2**32])
def test_invalid_id_or_row(device, bad):
    x, ids = torch.ones(4, 8, device=device), torch.tensor([[0, 1], [0, bad], [2, 2], [3, 3]], device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match="ids"):
            moesaic.permute(x, ids, 4)
        with pytest.raises(ValueError, match="row_map"):
            moesaic.unpermute(x, ids)
        return
    p = moesaic.permute(x, ids, 4)
    for y in (moesaic.unpermute(p.rows, p.row_map), moesaic.unpermute(x, ids)):
        assert y[1].isnan().all()
        assert (y[[0, 2, 3]] == 2).all()
