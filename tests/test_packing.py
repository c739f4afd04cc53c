"""The kernels that build the send buffer of expert parallelism, on one device."""

import pytest
import torch

from helpers import LAYOUTS, assert_same_bits, laid_out, to
from moesaic.parallel import packing
from moesaic.parallel.placement import Placement

pytestmark = pytest.mark.best_backend


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("capacity", [0, 40])
@pytest.mark.parametrize(("hidden", "top_k", "ranks"), [(2056, 3, 5), (37, 70, 300), (8, 1, 1)])
def test_each_rank_gets_each_of_its_tokens_once(device, layout, capacity, hidden, top_k, ranks):
    tokens, experts = 33, 401
    table = Placement(experts, ranks, torch.randint(ranks, (experts,)).tolist()).on(torch.device("cpu"))
    x, scales = torch.randn(tokens, hidden).bfloat16(), torch.randn(tokens, 3).half()
    ids, weights = torch.randint(-1, experts, (tokens, top_k)), torch.rand(tokens, top_k).bfloat16()

    here = (table[ids, 0] == torch.arange(ranks)[:, None, None]) & (ids >= 0)  # [ranks, T, k]
    rank, token = here.any(2).nonzero().T
    row = rank * capacity + token if capacity else torch.arange(len(rank))
    rows = ranks * capacity or len(row)
    expected_map = torch.full(ids.shape, -1).index_put((token, here[rank, token].int().argmax(1)), row)
    local_ids, local_weights = torch.where(here, table[ids, 1], -1), here * weights.float()
    expected = (x[token], scales[token], local_ids[rank, token], local_weights[rank, token])

    inputs = [to(device, laid_out(tensor, layout)) for tensor in (x, scales, ids, weights)]
    row_map, counts = packing.layout(inputs[2], table.to(device), ranks, capacity)
    assert row_map.tolist() == expected_map.tolist()
    assert counts.tolist() == ([] if capacity else here.any(2).sum(1).tolist())
    buffer = packing.pack(row_map, rows, *inputs, table.to(device), capacity=capacity)
    parts = packing.unpack(buffer, packing.parts_of(*inputs))
    for actual, values, vacant in zip(parts, expected, (0, 0, -1, 0), strict=True):
        assert_same_bits(actual, values.new_full(actual.shape, vacant).index_put((row,), values))


@pytest.mark.parametrize("capacity", [0, 2])
@pytest.mark.parametrize("bad", [4, -2, 2**40])
def test_an_invalid_id_is_no_address(device, capacity, bad):
    ids, table = torch.tensor([[0, 3], [1, bad]], device=device), Placement(4, 2).on(device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=rf"ids\[1, 1\] is {bad}"):
            packing.layout(ids, table, 2, capacity)
    else:
        assert packing.layout(ids, table, 2, capacity)[0].tolist() == [[0, 2], [1, -2]]


def test_a_row_past_the_buffer_is_not_written(device):
    x, row_map = torch.ones(2, 4, device=device), torch.tensor([[0], [1]], device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"row_map\[1, 0\] is 1"):
            packing.pack(row_map, 1, x)
    else:
        assert packing.pack(row_map, 1, x).view(torch.float32).tolist() == [[1] * 4]
