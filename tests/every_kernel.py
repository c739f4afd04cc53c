"""Calls every kernel, in each of its variants, on a small problem: the program to run under a sanitizer.

    python tests/every_kernel.py [shard shards]

Inputs are made on the CPU, so that hardly any other kernel runs on a GPU. The other tests check the results.
"""

import itertools
import sys
from functools import partial

import torch

import moesaic
from helpers import gradients, laid_out, make_experts, make_layer, make_moe, make_product, to
from moesaic.parallel import packing
from moesaic.parallel.placement import Placement
from rules import RULES


def layer(device, dtype, weights, tokens):
    hidden, intermediate = (67, 45) if weights == "odd" else (288, 160)
    inputs = make_moe(tokens, hidden, intermediate, 3, 2, dtype, biases=True)
    matrices = {name: inputs[name] for name in ("w1", "w2")}
    if weights == "transposed":
        inputs |= {name: laid_out(w, weights) for name, w in matrices.items()} | {"interleaved": True}
    elif weights not in ("plain", "odd"):
        inputs |= {name: moesaic.quantize(w, weights) for name, w in matrices.items()}
    inputs = to(device, inputs)
    moesaic.moe(**inputs)
    if weights in ("plain", "transposed", "odd", "fp8_block"):
        gradients(moesaic.moe, inputs, d_out=inputs["x"])


def options(device, dtype):
    inputs = make_experts(40, 72, 40, 3, 4, dtype, activation="gelu") | {"ids": torch.randint(-1, 10, (40, 4))}
    inputs |= {"first_expert": 2, "num_experts": 10, "identity_from": 8, "weight_on_input": True, "recompute": True}
    buffers = [torch.zeros(inputs[name].shape).to(device) for name in ("w1", "w2")]
    gradients(moesaic.experts, to(device, inputs) | {"grad_buffers": buffers})
    portable = [(tokens, 40, 520) for tokens in (3, 300, 900, 2500, 5000, 9000)]
    # On Hopper, tiles of one team and of two: split, and then whole.
    hopper = [(300, 130, 1544), (600, 130, 1032), (3500, 130, 520), (9000, 130, 520)]
    for *sizes, hidden in portable + hopper:
        moesaic.router_logits(*(torch.randn(rows, hidden).to(dtype).to(device) for rows in sizes))
    moesaic.moe(**to(device, make_layer(3, 72, 40, 16, dtype) | RULES["sigmoid_bias_group"](3, 16)))


def pieces(device, dtype):
    for width in (72, 37):
        gradients(moesaic.grouped_gemm, to(device, make_product([3, 0, 70], width, width, dtype, spare_rows=2)))
        gradients(moesaic.activate, to(device, {"p": torch.randn(9, 2 * width).to(dtype), "activation": "swiglu"}))
        x, ids, weights = (t.to(device) for t in (torch.randn(9, width).to(dtype), random_ids(9, 4), torch.rand(9, 3)))
        p = moesaic.permute(x, ids, 4, weights, pad_to=4)
        gradients(moesaic.unpermute, {"rows": p.rows, "row_map": p.row_map, "weights": weights})
        for capacity in (0, 12):
            table = Placement(4, 2).on(device)
            row_map, _ = packing.layout(ids, table, 2, capacity)
            packing.pack(row_map, 24, x, weights, ids, weights, table, capacity=capacity)


def random_ids(tokens, experts):
    return torch.randint(-1, experts, (tokens, 3))


def routing(device):
    for rule, experts in [*((rule, 96) for rule in RULES), *(("sigmoid_bias_group", e) for e in (256, 512, 896, 1600))]:
        gradients(lambda **inputs: moesaic.route(**inputs)[0], to(device, RULES[rule](5, experts)))
    for tokens, experts, dtype in itertools.product((9, 2800), (40, 4099), (torch.int32, torch.int64)):
        moesaic.permute(None, random_ids(tokens, experts).to(dtype).to(device), experts)


def cases(backends):
    """Yields a back end's name and a function of the device. With no tile pinned, the tokens choose each in turn."""
    names = [backend.name for backend in backends]
    whole = [name for name in names if "/" not in name and not any(other.startswith(name + "/") for other in names)]
    yield from ((name, partial(routing)) for name in whole)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for name in names if dtype != torch.float32 else whole:
            if name in whole or "/" not in name:
                yield from ((name, partial(function, dtype=dtype)) for function in (options, pieces))
            counts = (3, 40, 130) if name in whole else (3, 130) if "/" in name else ()
            kinds = ["plain", "transposed", "fp8_block", "mxfp4", "nvfp4", "int4", "int8"] + ["odd"] * (name in whole)
            for weights, tokens in itertools.product(kinds, counts):
                yield name, partial(layer, dtype=dtype, weights=weights, tokens=tokens)


def main(shard=0, shards=1):
    usable = [backend for backend in moesaic.backends() if backend.runs_here]
    device = torch.device(usable[0].device)
    mine = list(cases([backend for backend in usable if backend.device == device.type]))[shard::shards]
    for number, (name, case) in enumerate(mine, 1):
        print(f"{number}/{len(mine)} {name} {case.func.__name__}", *case.keywords.values(), flush=True)
        with moesaic.use_backend(name):
            case(device)
        if device.type == "cuda":
            torch.cuda.synchronize()
    print("Every case has run.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
