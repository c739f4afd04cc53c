"""Bad input gets an error that names the argument. Arguments are checked above the back ends, so the CPU suffices."""

import pytest
import torch

import moesaic
from helpers import assert_same_bits, make_experts, make_moe, to

bf16 = torch.bfloat16


def zeros(*shape, dtype=bf16):
    return torch.zeros(shape, dtype=dtype)


VALID = {
    "moe": lambda: make_moe(4, 16, 8, 4, 2),
    "experts": lambda: make_experts(4, 16, 8, 4, 2),
    "route": lambda: {"logits": torch.randn(4, 64), "top_k": 2},
    "permute": lambda: {"x": zeros(4, 16), "ids": zeros(4, 2, dtype=torch.int32), "num_experts": 4},
    "unpermute": lambda: {"rows": zeros(8, 16), "row_map": zeros(4, 2, dtype=torch.int32)},
    "grouped_gemm": lambda: {"a": zeros(4, 16), "b": zeros(2, 16, 8), "counts": torch.tensor([1, 3])},
    "activate": lambda: {"p": zeros(4, 16), "activation": "swiglu"},
}


@pytest.mark.parametrize(
    ("operator", "changes", "message"),
    [
        ("moe", {"x": zeros(4, 16, dtype=torch.float64)}, "x has dtype float64"),
        ("moe", {"x": zeros(4, 16, dtype=torch.complex64)}, "x has dtype torch.complex64"),
        ("moe", {"x": zeros(4, 12)}, "w1 has shape"),
        ("moe", {"x": zeros(2, 2, 16), "logits": zeros(4, 1, 4)}, "logits has shape"),
        ("moe", {"w1": zeros(4, 16, 16, dtype=torch.float16)}, "w1 has dtype float16"),
        ("moe", {"w1": zeros(4, 15, 16)}, "w1 has 15 rows"),
        ("moe", {"w1": zeros(4, 16, 16).to_sparse()}, "w1 has layout"),
        ("moe", {"w1": zeros(1, 1, 4, 16, 16)}, "w1 has 5 axes"),
        ("moe", {"w2": zeros(4, 8, 16)}, "w2.mT"),
        ("moe", {"w2": zeros(3, 16, 8)}, "w2 has shape"),
        ("moe", {"b1": zeros(4, 8)}, "b1 has shape"),
        ("moe", {"b2": zeros(16)}, "b2 has shape"),
        ("moe", {"logits": zeros(3, 4)}, "logits has shape"),
        ("moe", {"logits": zeros(4, 5)}, "logits"),
        ("moe", {"logits": None}, "logits"),
        ("moe", {"router": zeros(4, 16)}, "router"),
        ("moe", {"logits": None, "router": zeros(4, 15)}, "router has shape"),
        ("moe", {"top_k": 5}, "top_k is 5"),
        ("moe", {"activation": "swish"}, "activation is"),
        ("moe", {"activation": moesaic.Activation("tanh")}, "activation.function"),
        ("moe", {"activation": moesaic.Activation(up_limit=-1)}, "activation.up_limit"),
        ("moe", {"out": zeros(4, 15)}, "out has shape"),
        ("moe", {"out": zeros(4, 16, dtype=torch.float32)}, "out has dtype"),
        ("moe", {"out": zeros(1, 16).expand(4, 16)}, "out has strides"),
        ("moe", {"x": zeros(1, 4, 16), "out": zeros(2, 4, 16)}, "out is"),
        ("experts", {"ids": zeros(4, 2)}, "ids has dtype"),
        ("experts", {"weights": zeros(4, 3)}, "weights has shape"),
        ("experts", {"num_experts": 3}, "num_experts is 3"),
        ("experts", {"num_experts": 6, "first_expert": 3}, "first_expert is 3"),
        ("experts", {"first_expert": 1}, "num_experts"),
        ("route", {"top_k": 65}, "top_k is 65"),
        ("route", {"top_k": 0}, "top_k is 0"),
        ("route", {"top_k": 10**15}, "top_k is"),
        ("route", {"score": "tanh"}, "score is 'tanh'"),
        ("route", {"groups": 3}, "groups is 3"),
        ("route", {"groups": 4, "top_groups": 5}, "top_groups is 5"),
        ("route", {"groups": 64, "top_groups": 1}, "top_k is 2"),
        ("route", {"bias": zeros(63)}, "bias has shape"),
        ("route", {"eps": -1.0}, "eps is"),
        ("route", {"shared": -1}, "shared is -1"),
        ("route", {"score": "sparsemixer", "bias": zeros(64)}, "sparsemixer"),
        ("permute", {"pad_to": 0}, "pad_to is 0"),
        ("permute", {"pad_to": 2**30}, "pad_to"),
        ("permute", {"num_experts": 10**12}, "num_experts is"),
        ("permute", {"x": zeros(5, 16)}, "x has shape"),
        ("permute", {"x": zeros(4)}, "x has shape"),
        ("permute", {"scales": zeros(3, 1)}, "scales has shape"),
        ("unpermute", {"rows": zeros(8, 16, dtype=torch.int8)}, "rows has dtype"),
        ("unpermute", {"weights": zeros(4, 1)}, "weights has shape"),
        ("grouped_gemm", {"b": zeros(2, 8, 16)}, "b.mT"),
        ("grouped_gemm", {"b": zeros(16, 8)}, "b has shape"),
        ("grouped_gemm", {"counts": None}, "counts and offs"),
        ("grouped_gemm", {"offs": torch.tensor([1, 4])}, "counts and offs"),
        ("grouped_gemm", {"counts": torch.tensor([4])}, "counts has shape"),
        ("grouped_gemm", {"bias": zeros(8)}, "bias has shape"),
        ("activate", {"p": zeros(4, 15)}, "p has 15 columns"),
    ],
)
def test_bad_value(operator, changes, message):
    with pytest.raises(ValueError, match=message):
        getattr(moesaic, operator)(**VALID[operator]() | changes)


@pytest.mark.parametrize(
    ("operator", "name", "value"),
    [
        ("moe", "x", [[1.0]]),
        ("moe", "w1", zeros(4, 16, 16, dtype=torch.float32).numpy()),
        ("moe", "top_k", 2.0),
        ("moe", "top_k", None),
        ("moe", "renormalize", None),
        ("moe", "scale", "1"),
        ("moe", "activation", 3),
        ("experts", "ids", [[0, 1]] * 4),
        ("route", "top_k", 1.5),
        ("permute", "weights", 1.0),
        ("grouped_gemm", "counts", [1, 3]),
        ("activate", "activation", torch.relu),
    ],
)
def test_bad_type(operator, name, value):
    with pytest.raises(TypeError, match=f"moesaic.{operator}: {name} is"):
        getattr(moesaic, operator)(**VALID[operator]() | {name: value})


@pytest.mark.parametrize("operator", VALID)
def test_meta_tensors_give_the_shapes_of_real_ones(operator):
    inputs = VALID[operator]()
    on_meta = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in inputs.items()}
    real, meta = (torch.utils._pytree.tree_leaves(getattr(moesaic, operator)(**i)) for i in (inputs, on_meta))
    assert [t.shape for t in real if t is not None] == [t.shape for t in meta if t is not None]


def test_lazily_negated_tensor():
    p = torch.randn(4, 16, dtype=torch.complex64).conj().imag
    assert p.is_neg()
    assert_same_bits(moesaic.activate(p, "swiglu"), moesaic.activate(p.resolve_neg(), "swiglu"))


def test_out_counts_as_a_change_for_autograd():
    out = torch.ones(4, 8, dtype=bf16)
    loss = (torch.ones(4, 8, requires_grad=True) * out).sum()
    moesaic.activate(zeros(4, 16), "swiglu", out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_unknown_backend():
    with pytest.raises(ValueError, match="name is 'tpu'"), moesaic.use_backend("tpu"):
        pass


@pytest.mark.parametrize("name", [backend.name for backend in moesaic.backends() if backend.device == "cuda"][:1])
def test_a_gpu_back_end_leaves_cpu_tensors_to_the_best_of_theirs(name):
    inputs = VALID["moe"]()
    with moesaic.use_backend(name):
        y = moesaic.moe(**inputs)
    assert_same_bits(y, moesaic.moe(**inputs))


@pytest.mark.best_backend
def test_out_of_memory_is_an_ordinary_exception(device):
    inputs = to(device, make_experts(1, 8, 8, 1, 1))
    before = moesaic.experts(**inputs)
    # From tensors of a few bytes, a workspace of 8 TB on a GPU, and of more than a CPU can address.
    wide, slots = 2**22 if device.type == "cuda" else 2**30, (1, 2**20)
    absurd = {
        "w1": inputs["w1"][:, :1].expand(1, wide, 8),
        "w2": inputs["w2"][..., :1].expand(1, 8, wide),
        "weights": inputs["weights"].expand(slots),
        "ids": inputs["ids"].expand(slots),
    }
    with pytest.raises(torch.OutOfMemoryError):
        moesaic.experts(**inputs | absurd | {"activation": "silu"})
    assert_same_bits(moesaic.experts(**inputs), before)
