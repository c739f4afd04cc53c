import pytest
import torch

import moesaic
from helpers import (
    DTYPES,
    LAYOUTS,
    check,
    check_exact_product,
    integers,
    laid_out,
    make_product,
    name_of,
    to,
)

pytestmark = pytest.mark.tiles

RAGGED = [3, 0, 17, 1, 0, 8, 64, 65, 129, 257]


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize(
    ("counts", "inner", "outputs"),
    [
        (RAGGED, 64, 128),
        (RAGGED, 200, 328),
        (RAGGED, 8, 8),
        (RAGGED, 37, 19),
        ([1, 2, 0, 5], 2048, 384),
        ([700], 136, 96),
        ([1, 0, 2] * 400, 16, 24),
        ([0, 0], 16, 16),
        ([2, 3], 0, 8),
        ([2, 3], 1, 1),
    ],
)
def test_any_size(device, layout, counts, inner, outputs):
    inputs = make_product(counts, inner, outputs)
    check_exact_product(device, inputs | {"b": laid_out(inputs["b"], layout)})


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_error_bound(device, dtype):
    a, b = torch.randn(sum(RAGGED), 264).to(dtype), torch.randn(len(RAGGED), 136, 264).to(dtype).mT
    check("grouped_gemm", device, {"a": a, "b": b, "offs": torch.tensor(RAGGED).cumsum(0)})


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(device, layout):
    check_exact_product(device, {name: laid_out(t, layout) for name, t in make_product([5, 0, 19], 72, 40).items()})


def test_one_matrix_for_all_groups(device):
    inputs = make_product([5, 20, 3], 64, 64)
    check_exact_product(device, inputs | {"b": inputs["b"][:1].expand(3, -1, -1), "bias": inputs["bias"].float()})


def test_rows_past_the_last_group_are_zero_and_unread(device):
    inputs = make_product([3, 7], 16, 16, spare_rows=6)
    inputs["a"][10:] = torch.nan
    check_exact_product(device, inputs)


def test_no_groups(device):
    check_exact_product(device, make_product([], 16, 16, spare_rows=3))


@pytest.mark.parametrize("groups", [{"counts": [3, 8]}, {"counts": [-1, 3]}, {"offs": [5, 4]}, {"counts": [2**32, 1]}])
def test_groups_that_do_not_fit(device, groups):
    ((name, sizes),) = groups.items()
    inputs = to(device, {"a": integers(10, 16), "b": integers(2, 16, 16), name: torch.tensor(sizes)})
    if device.type == "cpu":
        with pytest.raises(ValueError, match=name):
            moesaic.grouped_gemm(**inputs)
    else:
        assert moesaic.grouped_gemm(**inputs).isnan().all()
