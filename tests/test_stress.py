"""The persistent kernels can neither hang nor corrupt, whatever runs beside them or ran before."""

import concurrent.futures

import pytest
import torch

import moesaic
from helpers import gradients, make_moe, to

pytestmark = [pytest.mark.gpu, pytest.mark.best_backend]
# One launch for the whole layer, and the largest tiles after a sort.
few_and_many = pytest.mark.parametrize("tokens", [4, 1500])
each_kernel = pytest.mark.parametrize("weights", ["plain", "fp8_block", "mxfp4"])


@pytest.fixture(autouse=True)
def back_to_back(monkeypatch):
    """Nothing fills new memory here, so kernels overlap their launches, and find each other's leftovers."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)


def make(device, tokens, weights="plain"):
    inputs = make_moe(tokens, 512, 256, 16, 8)
    if weights != "plain":
        inputs |= {name: moesaic.quantize(inputs[name], weights) for name in ("w1", "w2")}
    return to(device, inputs)


def results(inputs):
    """The output and every gradient, in one vector."""
    every = gradients(moesaic.moe, inputs, d_out=inputs["x"]).values()
    return torch.cat([tensor.flatten().float() for tensor in (moesaic.moe(**inputs), *every)])


def mismatches(inputs, expected, calls):
    """Counted on the device, so that the host runs ahead."""
    return sum((results(inputs) != expected).sum() for _ in range(calls))


@pytest.mark.parametrize(
    ("tokens", "weights", "replays"),
    [
        *((tokens, weights, 1000) for tokens in (4, 1500) for weights in ("plain", "fp8_block", "mxfp4")),
        *(pytest.param(tokens, "plain", 100_000, marks=pytest.mark.huge) for tokens in (4, 150)),
    ],
)
def test_graph_replays_under_changing_routing(device, tokens, weights, replays):
    inputs, count = make(device, tokens, weights), 37
    skews = torch.linspace(0, 4, count)[:, None, None] * torch.randn(count, 1, 16)
    routings = (torch.randn(count, tokens, 16) + skews).to(device)
    expected = torch.stack([moesaic.moe(**inputs | {"logits": logits}) for logits in routings])
    step = torch.zeros(1, dtype=torch.int64, device=device)
    wrong = torch.zeros_like(inputs["x"], dtype=torch.bool)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        turn = step % count
        y = moesaic.moe(**inputs | {"logits": routings.index_select(0, turn)[0]})
        wrong |= y != expected.index_select(0, turn)[0]
        step += 1
    for _ in range(replays):
        graph.replay()
    assert step.item() == replays
    assert not wrong.any()


@few_and_many
@each_kernel
def test_two_streams_at_once(device, tokens, weights):
    layers = [make(device, tokens, weights) for _ in range(2)]
    expected, outputs = [moesaic.moe(**inputs) for inputs in layers], []
    torch.cuda.synchronize()
    for inputs in layers:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # both queues fill before either starts
            outputs.append(torch.stack([moesaic.moe(**inputs) for _ in range(50)]))
    torch.cuda.synchronize()
    assert all((ys == y).all() for ys, y in zip(outputs, expected, strict=True))


def test_threads_with_a_stream_each(device):
    layers = [make(device, tokens, weights) for tokens in (1, 40, 1500) for weights in ("plain", "fp8_block")]
    expected = [results(inputs) for inputs in layers]
    torch.cuda.synchronize()

    def work(inputs, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            return mismatches(inputs, wanted, 30).item()

    with concurrent.futures.ThreadPoolExecutor(len(layers)) as pool:
        assert list(pool.map(work, layers, expected)) == [0] * len(layers)


@few_and_many
@pytest.mark.parametrize("neighbour", ["sleepers", "products"])
def test_beside_kernels_that_hold_part_of_the_gpu(device, tokens, neighbour):
    """A sleeper holds one multiprocessor throughout. A product takes many, and gives them back as it goes."""
    inputs, matrix = make(device, tokens), torch.zeros(4096, 4096, dtype=torch.bfloat16, device=device)
    expected = results(inputs)
    assert mismatches(inputs, expected, 1) == 0
    for _ in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            if neighbour == "sleepers":
                torch.cuda._sleep(200_000_000)
            else:
                for _ in range(60):
                    torch.mm(matrix, matrix)
    wrong = mismatches(inputs, expected, 30)
    torch.cuda.synchronize()
    assert wrong == 0


@few_and_many
@each_kernel
def test_workspace_full_of_garbage(device, tokens, weights):
    inputs = make(device, tokens, weights)
    expected = results(inputs)
    for low, high in ((0, 1), (1, 2), (127, 128), (255, 256), (0, 256)):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # PyTorch hands out again what a stream has freed. It keeps blocks of up to 1 MiB apart from the larger ones.
        with torch.cuda.stream(torch.cuda.Stream()):
            blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in [2**20] * 8 + [2**28]]
            addresses = [range(block.data_ptr(), block.data_ptr() + len(block)) for block in blocks]
            while blocks:
                blocks.pop().random_(low, high)
            assert any(torch.empty(1, device=device).data_ptr() in span for span in addresses)
            assert mismatches(inputs, expected, 1).item() == 0
