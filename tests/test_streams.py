"""Streams, graphs and devices."""

import pytest
import torch

import moesaic
from helpers import assert_same_bits, every_operator, make_moe, to

pytestmark = pytest.mark.gpu
few_and_many = pytest.mark.parametrize("tokens", [4, 300])


def change(inputs):
    inputs["x"].normal_()
    inputs["logits"].normal_()


@few_and_many
def test_side_stream(device, tokens):
    inputs = to(device, make_moe(tokens, 64, 64, 8, 2))
    every_operator(**inputs)  # loading a kernel waits for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        change(inputs)
        y = every_operator(**inputs)
    torch.cuda.synchronize()
    assert_same_bits(y, every_operator(**inputs))


@few_and_many
def test_graph_replay(device, tokens):
    inputs = to(device, make_moe(tokens, 64, 64, 8, 2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = every_operator(**inputs)
    every_operator(**to(device, make_moe(4096, 64, 64, 8, 2)))
    bystanders = [torch.full((size,), 7, device=device) for size in (64, 4096, 2**20)]
    for _ in range(3):
        change(inputs)
        graph.replay()
        assert_same_bits(y, every_operator(**inputs))
    assert all((tensor == 7).all() for tensor in bystanders)


def test_mixed_devices(device):
    inputs = make_moe(4, 64, 64, 4, 2)
    with pytest.raises(ValueError, match="w2 is on cpu"):
        moesaic.moe(**to(device, inputs) | {"w2": inputs["w2"]})


def test_device_that_is_not_current(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs, other = make_moe(4, 64, 64, 4, 2), torch.device("cuda:1")
    assert_same_bits(every_operator(**to(other, inputs)), every_operator(**to(device, inputs)))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="w1 is on cuda:1"):
        moesaic.moe(**to(device, inputs) | {"w1": inputs["w1"].to(other)})
