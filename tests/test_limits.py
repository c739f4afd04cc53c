"""Nonsense sizes are refused at once, and memory grows no faster than the work."""

import json
import multiprocessing
import resource

import pytest
import torch

import moesaic
from helpers import gradients, make_experts, make_moe
from moesaic import cli


def anything(*shape, dtype=torch.bfloat16):
    """A tensor of any size in a few bytes."""
    return torch.zeros((), dtype=dtype).expand(shape)


def nonsense_is_refused(folder):
    torch.set_num_threads(1)
    seconds = int(resource.getrusage(resource.RUSAGE_SELF).ru_utime) + 60
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))

    layer, ids = make_moe(4, 16, 8, 4, 2), anything(4, 2, dtype=torch.int32)
    long_ids = anything(4, 2**30, dtype=torch.int32)
    for size in (2**31, 2**40, 2**70):
        for name in ("top_k", "shared", "groups", "top_groups", "group_top", "first_expert", "num_experts"):
            with pytest.raises((ValueError, TypeError), match=name):
                moesaic.moe(**layer | {name: size})
        for name in ("num_experts", "pad_to", "total_experts"):
            with pytest.raises((ValueError, TypeError), match=name):
                moesaic.permute(layer["x"], ids, **{"num_experts": 4, name: size})
        for name in ("hidden", "intermediate", "num_experts", "top_k", "shared_experts"):
            with pytest.raises(ValueError, match=name):
                moesaic.MoE(**{"hidden": 8, "intermediate": 8, "num_experts": 4, "top_k": 1, name: size})
        assert moesaic.quantize(layer["w1"], "int4", group_size=size).scales.shape == (4, 16, 1)
    with pytest.raises(ValueError, match=r"T \* k"):
        moesaic.experts(layer["x"], layer["w1"], layer["w2"], anything(4, 2**30), long_ids)
    with pytest.raises(ValueError, match=r"T \* k"):
        moesaic.unpermute(layer["x"], long_ids)
    with pytest.raises(RuntimeError, match="allocate"):
        moesaic.activate(anything(2**30, 2**10), "swiglu")

    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
    commands = [["--tokens=1-16777216"], ["--hidden=1-9999", "--experts=8-9999"], ["--op=pack", "--experts=16777216"]]
    for key in sizes:
        (folder / f"{key}.json").write_text(json.dumps(sizes | {key: 2**40}))
        commands.append([str(folder / f"{key}.json")])
    for arguments in commands:
        with pytest.raises(SystemExit, match="2"):
            cli.main(["bench", "--device=cpu", "--tokens=65536", *arguments])
    assert moesaic.moe(**layer).isfinite().all()


def test_nonsense_sizes_under_a_cap_on_memory_and_time(tmp_path):
    process = multiprocessing.get_context("spawn").Process(target=nonsense_is_refused, args=(tmp_path,))
    process.start()
    process.join()
    assert process.exitcode == 0


def allocated_bytes(device, inputs):
    """By the forward and the backward pass together, workspaces included."""
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        gradients(moesaic.experts, inputs, ["x", "weights"], d_out=inputs["x"])
    return sum(max(event.nbytes(), 0) for event in profile.kineto_results.events())


@pytest.mark.best_backend
def test_memory_follows_the_slots_and_not_tokens_times_experts(device):
    usual, tenfold_tokens, tenfold_experts = (
        allocated_bytes(device, make_experts(tokens, 32, 16, experts, 2))
        for tokens, experts in ((2000, 256), (20000, 256), (2000, 2560))
    )
    assert 2000 * 2 * 32 * 2 < usual < tenfold_tokens <= 10 * usual
    assert tenfold_experts - usual < 2000 * (2560 - 256) / 8  # less than a bit for each further pair
