"""Expert parallelism between real processes. A function whose first argument is `device` runs on every rank."""

import datetime
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moesaic
from helpers import assert_same_bits, assert_within_bound, integers, make_layer, to, widened
from moesaic import reference
from ranks import Ranks
from test_docs import blocks

GROUPS = [("cpu", 2), ("cpu", 3), ("cpu", 4), pytest.param(("cuda", 2), marks=pytest.mark.gpu)]
in_both_modes = pytest.mark.parametrize("capacity", [None, 12], ids=["throughput", "low-latency"])


@pytest.fixture(scope="module", params=GROUPS, ids="{0[0]}-{0[1]}".format)
def ranks(request, tmp_path_factory):
    with Ranks(*request.param, tmp_path_factory.mktemp("ranks")) as started:
        yield started


def batches(tokens, hidden, experts, top_k, least_id=-1):
    """Every rank's x, ids and weights, the same on all ranks. `tokens` is cycled through."""
    torch.manual_seed(1)
    counts = [tokens[rank % len(tokens)] for rank in range(dist.get_world_size())]
    return [
        (integers(t, hidden, limit=8), torch.randint(least_id, experts, (t, top_k)), torch.rand(t, top_k) + 0.1)
        for t in counts
    ]


def mine(device, everyone):
    return [tensor.to(device) for tensor in everyone[dist.get_rank()]]


def layer_matches_one_device(device, capacity, tokens, hidden, intermediate, experts, top_k, options):
    options = dict(options)
    torch.manual_seed(0)
    placement = torch.randint(dist.get_world_size(), (experts,)).tolist() if options.pop("scattered", False) else None
    ep = moesaic.ExpertParallel(experts, placement=placement, capacity=capacity and max(capacity, *tokens))
    layer = make_layer(0, hidden, intermediate, experts, activation=options.pop("activation", "swiglu"), biases=True)
    everyone = batches(tokens, hidden, options.pop("ids_below", experts), top_k)
    if "only_id" in options:
        only_id = options.pop("only_id")
        everyone = [(x, ids.fill_(only_id), weights) for x, ids, weights in everyone]
    x, ids, weights = (torch.cat(parts) for parts in zip(*everyone, strict=True))
    whole = layer | options | {"x": x / 4, "ids": ids, "weights": weights}
    dy = torch.randn(x.shape).to(x.dtype)

    first = sum(len(batch[0]) for batch in everyone[: ep.rank])
    my_tokens, my_experts = slice(first, first + len(everyone[ep.rank][0])), list(ep.local_experts)
    shares = dict.fromkeys(("x", "weights", "ids"), my_tokens) | dict.fromkeys(("w1", "w2", "b1", "b2"), my_experts)
    names = [name for name in shares if name != "ids"]

    def results(function, inputs, dy):
        inputs = inputs | {name: inputs[name].clone().requires_grad_() for name in names}
        y = function(**inputs)
        gradients = torch.autograd.grad(y, [inputs[name] for name in names], dy.to(y))
        return dict(zip(names, gradients, strict=True)) | {"y": y}

    local = to(device, whole | {name: whole[name][share] for name, share in shares.items()})
    actual, again = (results(ep.experts, local, dy[my_tokens]) for _ in range(2))
    exact, plain = results(reference.experts, widened(whole), dy), results(reference.experts, whole, dy)
    for name, value in actual.items():
        assert_same_bits(value, again[name])
        # A token's output is judged alone, and a gradient as a whole.
        shaped = (lambda t: t) if name == "y" else torch.flatten
        expected = (shaped(result[name][shares.get(name, my_tokens)]) for result in (exact, plain))
        assert_within_bound(shaped(value), *expected, dtype=x.dtype, name=name)


@in_both_modes
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(([5], 64, 32, 10, 2, {}), id="experts-that-do-not-divide"),
        pytest.param(([7, 0, 12, 1], 40, 24, 9, 14, {"scattered": True}), id="ragged-batches-and-own-placement"),
        pytest.param(([3, 4], 33, 17, 70, 64, {"activation": "relu2"}), id="odd-sizes-top-64"),
        pytest.param(([3], 2880, 16, 2, 2, {"interleaved": True}), id="ranks-without-experts"),
        pytest.param(([6, 5], 32, 16, 8, 2, {"ids_below": 2, "weight_on_input": True}), id="ranks-receive-nothing"),
        pytest.param(([6, 0], 32, 16, 8, 2, {"ids_below": 2}), id="ranks-send-and-receive-nothing"),
        pytest.param(([1024], 16, 16, 16, 1, {"only_id": 15}), id="one-hot-expert"),
    ],
)
def test_layer_and_gradients(ranks, capacity, case):
    ranks.run(layer_matches_one_device, capacity, *case)


def rows_arrive_as_specified(device, capacity, dtype, hidden):
    ep = moesaic.ExpertParallel(11, capacity=capacity)
    everyone = [(x.to(dtype), ids, w, torch.rand(len(x), 3)) for x, ids, w in batches([9, 0, 12], hidden, 11, 22)]
    everyone = [(x, ids.masked_fill(torch.rand(ids.shape) < 0.85, -1), w, s) for x, ids, w, s in everyone]
    x, ids, weights, scales = mine(device, everyone)

    all_x, all_ids, all_weights, all_scales = (torch.cat(parts) for parts in zip(*everyone, strict=True))
    here = (all_ids >= ep.local_experts.start) & (all_ids < ep.local_experts.stop)
    local_ids = torch.where(here, all_ids - ep.local_experts.start, -1).int()
    comes = here.any(1)

    arrived = ep.dispatch(x.mT.contiguous().mT if hidden % 2 else x, ids, weights, scales=scales)
    used = (arrived.ids >= 0).any(1)
    assert len(used) == (capacity * ep.ranks if capacity else comes.sum())
    for actual, expected in zip(arrived, (all_x, all_scales, local_ids, all_weights * here), strict=False):
        assert_same_bits(actual[used], expected[comes])
        assert (actual[~used].float() == (-1 if actual is arrived.ids else 0)).all()
    repeated = ep.dispatch(x, scales=scales * 2, handle=arrived.handle)
    assert_same_bits(repeated.rows, arrived.rows)
    assert_same_bits(repeated.scales, arrived.scales * 2)

    for pad_to in (1, 4):
        pairs = ep.dispatch(x, ids, weights, scales=scales, per_pair=True, pad_to=pad_to)
        expected = reference.permute(all_x.float(), local_ids, len(ep.local_experts), None, all_scales, pad_to)
        count = len(expected.rows) if capacity else None
        assert_same_bits(pairs.rows[:count].float(), expected.rows)
        assert_same_bits(pairs.scales[:count], expected.scales)
        assert not pairs.rows[len(expected.rows) :].float().any()
        assert (pairs.counts.tolist(), pairs.offsets.tolist()) == (expected.counts.tolist(), expected.offsets.tolist())
        y = ep.combine(pairs.rows.bfloat16(), pairs.handle)
        torch.testing.assert_close(y.float(), x.float() * (weights * (ids >= 0)).sum(1, True), rtol=0.02, atol=0)

    assert ep.load(ids).tolist() == all_ids[all_ids >= 0].bincount(minlength=11).tolist()


@in_both_modes
@pytest.mark.parametrize(("dtype", "hidden"), [(torch.bfloat16, 2880), (torch.float8_e4m3fn, 384), (torch.int8, 13)])
def test_received_rows(ranks, capacity, dtype, hidden):
    ranks.run(rows_arrive_as_specified, capacity, dtype, hidden)


def identity_experts_return_x(device, capacity, per_pair):
    ep = moesaic.ExpertParallel(32, capacity=capacity)
    x, ids, _ = mine(device, batches([3], 3584, 32, 16, least_id=0))
    x, weights = x.requires_grad_(), torch.full(ids.shape, 1 / 16, device=device, requires_grad=True)
    first, second = (ep.dispatch_async(x * factor, ids, weights, per_pair=per_pair) for factor in (1, 2))
    results = []
    for arrived in (second.wait(), first.wait()):
        rows = arrived.rows if per_pair else (arrived.rows * arrived.weights.sum(1, keepdim=True)).to(x.dtype)
        results.append(ep.combine_async(rows, arrived.handle))
    doubled, y = (result.wait() for result in results)
    assert torch.equal(y, x)
    assert torch.equal(doubled, 2 * x)

    dy = torch.zeros_like(x)
    dy[:, :8] = 1
    (y + doubled).backward(dy)
    assert torch.equal(x.grad, 3 * dy)
    assert torch.equal(weights.grad, 3 * x[:, :8].float().sum(1, keepdim=True).expand(-1, 16))


@in_both_modes
@pytest.mark.parametrize("per_pair", [False, True])
def test_overlapping_round_trips_are_exact(ranks, capacity, per_pair):
    ranks.run(identity_experts_return_x, capacity, per_pair)


def idle_ranks_join_the_backward_pass(device):
    ep = moesaic.ExpertParallel(8)
    x = torch.ones(3, 4, device=device, requires_grad=True)
    arrived = ep.dispatch(x, torch.zeros(3, 1, dtype=torch.int32, device=device), result_width=2)
    rows = arrived.rows[:, :2] * 5 if len(arrived.rows) else torch.empty(0, 2, device=device)
    ep.combine(rows, arrived.handle).sum().backward()
    assert x.grad.tolist() == [[5, 5, 0, 0]] * 3


def test_a_rank_that_skips_its_experts(ranks):
    ranks.run(idle_ranks_join_the_backward_pass)


def quantised_weights_pass_through(device, name):
    ep = moesaic.ExpertParallel(8)
    torch.manual_seed(0)
    layer = make_layer(0, 128, 64, 8)
    w1, w2 = (moesaic.quantize(layer[w], name).to(device) for w in ("w1", "w2"))
    x, ids, weights = mine(device, batches([5, 9], 128, 8, 3))
    share = slice(ep.local_experts.start, ep.local_experts.stop)
    y, expected = ep.experts(x, w1[share], w2[share], weights, ids), moesaic.experts(x, w1, w2, weights, ids)
    assert ((y - expected).float().norm(dim=1) <= 0.01 * expected.float().norm(dim=1)).all()


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4"])
def test_quantised_weights(ranks, name):
    ranks.run(quantised_weights_pass_through, name)


def wrappers_change_nothing(device, wrapper):
    group = dist.new_group([0, dist.get_world_size() - 1])
    if dist.get_rank(group) < 0:
        with pytest.raises(RuntimeError, match="not in the group"):
            moesaic.ExpertParallel(6, group)
        return
    ep = moesaic.ExpertParallel(6, group)
    x, ids, weights = mine(device, batches([5, 3], 32, 6, 2))
    layer = to(device, make_layer(0, 32, 16, 3))

    def plain(x):
        return ep.experts(x * 2, layer["w1"], layer["w2"], weights, ids) + 1

    wrapped = {
        "compile": lambda x: torch.compile(plain, backend="aot_eager")(x),
        "checkpoint": lambda x: checkpoint(plain, x, use_reentrant=False),
        "autocast": lambda x: torch.autocast(device.type, torch.bfloat16)(plain)(x.float()),
    }[wrapper]
    y, expected = wrapped(x.requires_grad_()), plain(x)
    assert_same_bits(y, expected)
    assert_same_bits(*(torch.autograd.grad(result.sum(), x)[0] for result in (y, expected)))


@pytest.mark.parametrize("ranks", GROUPS[1:2], indirect=True, ids=["cpu-3"])
@pytest.mark.parametrize("wrapper", ["checkpoint", "autocast", pytest.param("compile", marks=pytest.mark.compile)])
def test_a_subgroup_under_pytorch_wrappers(ranks, wrapper):
    ranks.run(wrappers_change_nothing, wrapper)


def the_manual_runs(device):
    exec("\n".join(blocks("docs/expert-parallel.md", "python")), {})


@pytest.mark.parametrize("ranks", GROUPS[1:2], indirect=True, ids=["cpu-3"])
def test_the_examples_of_the_manual(ranks):
    ranks.run(the_manual_runs)


def a_long_row_crosses_once(device):
    ep = moesaic.ExpertParallel(12)
    x, ids, weights = mine(device, batches([20], 7168, 12, 14, least_id=0))
    handle = ep.dispatch(x, ids, weights).handle
    assert handle.sent == [int((ids // (12 // ep.ranks) == rank).any(1).sum()) for rank in range(ep.ranks)]
    assert handle.bytes_sent <= 1.01 * sum(handle.sent) * x[0].nbytes


def test_bytes_sent(ranks):
    ranks.run(a_long_row_crosses_once)


def every_rank_hears_of_a_fault(device, capacity):
    odd = dist.get_rank() == 1

    def call(experts=12, placement=None, tokens=3, hidden=16, top_k=2, stored=None, first_id=0, **options):
        ep = moesaic.ExpertParallel(experts, placement=placement, capacity=capacity)
        inputs = make_layer(tokens, hidden, 8, stored or len(ep.local_experts), options.pop("dtype", torch.bfloat16))
        inputs |= {"weights": torch.rand(tokens, top_k), "ids": torch.full((tokens, top_k), first_id)}
        inputs = to(device, inputs | options)
        inputs["x"].requires_grad_(inputs.pop("trains", False))
        return ep.experts(**inputs)

    faults = [
        ({"hidden": 32}, r"\[T, 32\]"),
        ({"top_k": 3}, r"\[T, 3\]"),
        ({"dtype": torch.float16}, "torch.float16"),
        ({"experts": 13}, "13 experts"),
        ({"placement": [0, 1] * 6}, "rank 1: 12 experts placed as"),
        ({"activation": "geglu"}, "geglu"),
        ({"trains": True}, r"gradients=\[True"),
        ({"stored": 12}, "w1 holds 12 experts"),
        ({"w2": torch.zeros(1, 2, 3)}, "w2"),
        ({"weights": torch.zeros(5, 2)}, "weights has 5 rows"),
    ]
    faults += [({"tokens": 13}, "13 tokens are more than the capacity of 12")] * bool(capacity)
    faults += [({"first_id": 12}, r"ids\[0, 0\] is 12")] * (device.type == "cpu")
    for fault, message in faults:
        with pytest.raises(ValueError, match=message):
            call(**fault if odd else {})
        assert call().isfinite().all()


@in_both_modes
def test_disagreement(ranks, capacity):
    ranks.run(every_rank_hears_of_a_fault, capacity)


def an_unshared_error_is_final(device):
    x, ids, _ = mine(device, batches([4], 8, 4, 2))
    for fault, message in [
        (lambda ep, arrived: ep.dispatch(x.repeat(2, 1), ids.repeat(2, 1)), "capacity of 4"),
        (lambda ep, arrived: ep.dispatch(x.float(), ids), "the first one fixed"),
        (lambda ep, arrived: ep.dispatch(x.float(), handle=arrived.handle), "the handle was made for"),
        (lambda ep, arrived: ep.combine(arrived.rows[1:], arrived.handle), "rows has"),
        (lambda ep, arrived: ep.combine(arrived.rows.float(), arrived.handle), "result_dtype"),
    ]:
        ep = moesaic.ExpertParallel(4, capacity=4)
        with pytest.raises(ValueError, match=message):
            fault(ep, ep.dispatch(x, ids))
        with pytest.raises(RuntimeError, match="out of step"):
            ep.dispatch(x, ids)
    for options in ({"placement": [0, 9, 0, 0]}, {"placement": [0]}, {"capacity": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            moesaic.ExpertParallel(4, **options)


def test_errors_after_the_agreement(ranks):
    ranks.run(an_unshared_error_is_final)


def a_graph_follows_its_inputs(device):
    ep = moesaic.ExpertParallel(8, capacity=16)
    layer = to(device, make_layer(0, 128, 64, len(ep.local_experts)))
    x, ids, weights = mine(device, batches([9, 16], 128, 8, 3))
    ep.experts(x, layer["w1"], layer["w2"], weights, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ep.experts(x, layer["w1"], layer["w2"], weights, ids)
    for _ in range(3):
        x.normal_()
        ids.random_(-1, 8)
        graph.replay()
        assert_same_bits(y, ep.experts(x, layer["w1"], layer["w2"], weights, ids))

    ids[2, 1] = 8
    graph.replay()
    for result in (y, moesaic.ExpertParallel(8).experts(x, layer["w1"], layer["w2"], weights, ids)):
        assert result.isnan().any(1).nonzero().tolist() == [[2]]


@pytest.mark.parametrize("ranks", GROUPS[-1:], indirect=True, ids=["cuda-2"])
def test_cuda_graph_and_invalid_ids(ranks):
    ranks.run(a_graph_follows_its_inputs)


def the_survivor_gets_an_error(device, capacity, when, how):
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # or else NCCL's watchdog ends the process in place of raising
    group = dist.new_group()
    ep = moesaic.ExpertParallel(4, group, capacity=capacity)
    x, ids, _ = mine(device, batches([4], 8, 4, 2))
    arrived = ep.dispatch(x, ids)
    assert arrived.rows.any()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), group)
    if ep.rank == 1:
        time.sleep(600 if how == "stalls" else 0.3)
        os._exit(0)
    with pytest.raises(RuntimeError):
        ep.dispatch(x, ids) if when == "dispatch" else ep.combine(arrived.rows, arrived.handle)


@pytest.mark.parametrize(
    ("device_type", "capacity", "when", "how"),
    [
        ("cpu", None, "dispatch", "exits"),
        ("cpu", None, "combine", "exits"),
        ("cpu", 4, "dispatch", "exits"),
        ("cpu", 4, "combine", "stalls"),
        pytest.param("cuda", None, "dispatch", "exits", marks=pytest.mark.gpu),
        pytest.param("cuda", 4, "combine", "stalls", marks=pytest.mark.gpu),
    ],
)
def test_a_rank_dies(tmp_path, device_type, capacity, when, how):
    with Ranks(device_type, 2, tmp_path) as pair:
        pair.run(the_survivor_gets_an_error, capacity, when, how, dying=[1])


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ([str(Path(__file__).parents[1] / "examples" / "expert_parallel.py")], "matches one device"),
        (["-m", "moesaic", "bench", "--op=dispatch", "--hidden=64", "--tokens=5", "--device=cpu"], "2-rank throughput"),
    ],
    ids=["example", "benchmark"],
)
def test_torchrun(program, expected):
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *launcher, "--local-addr=127.0.0.1", *program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(expected) == 1
