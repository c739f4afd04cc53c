"""Inputs and comparisons. Inputs are made on the CPU, where the reference runs, and moved for the product."""

import contextlib

import torch
from torch import Tensor

import moesaic
from moesaic import _dispatch, reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ACTIVATIONS = [*reference.GATED_ACTIVATIONS, *reference.UNGATED_ACTIVATIONS]
CUSTOM_ACTIVATION = moesaic.Activation(
    "situ", gate_beta=2, gate_limit=1.5, post_limit=0.75, up_limit=1.25, up_beta=3, up_offset=0.5
)


def name_of(value):
    """A test's id."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def to(device, value):
    """Moves tensors with their strides, their alignment and the memory around them."""
    if isinstance(value, dict):
        return {name: to(device, item) for name, item in value.items()}
    if isinstance(value, moesaic.QuantizedWeight):
        return value.to(device)
    if not isinstance(value, Tensor) or value.device.type == device.type:
        return value
    memory = value.new_empty(0).set_(value.untyped_storage()).to(device)
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def widened(inputs):
    """The inputs of the float64 truth."""
    return {name: v.double() if isinstance(v, Tensor) and v.is_floating_point() else v for name, v in inputs.items()}


def integers(*shape, dtype=torch.bfloat16, limit=1):
    return torch.randint(-limit, limit + 1, shape).to(dtype)


def laid_out(tensor, layout):
    """The same values in other strides. NaN, or the largest integer, fills the memory around and between them."""
    if layout == "dense":
        return tensor
    if layout == "transposed":
        return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor
    before, step, after = {"padded": (8, 1, 8), "unaligned": (1, 1, 2), "strided": (0, 2, 0)}[layout]
    filler = torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
    end = before + step * tensor.shape[-1]
    return torch.full((*tensor.shape[:-1], end + after), filler, dtype=tensor.dtype)[..., before:end:step].copy_(tensor)


LAYOUTS = ["dense", "transposed", "padded", "unaligned", "strided"]


def is_gated(activation):
    return activation.gated if isinstance(activation, moesaic.Activation) else activation not in ACTIVATIONS[-4:]


def make_layer(tokens, hidden, intermediate, experts, dtype=torch.bfloat16, activation="swiglu", biases=False):
    """x and the experts' weights, scaled so that every intermediate value is about 1."""
    outputs = intermediate * (2 if is_gated(activation) else 1)
    inputs = {
        "x": torch.randn(tokens, hidden),
        "w1": torch.randn(experts, outputs, hidden) / max(hidden, 1) ** 0.5,
        "w2": torch.randn(experts, hidden, intermediate) / max(intermediate, 1) ** 0.5,
    }
    if biases:
        inputs |= {"b1": torch.randn(experts, outputs) / 2, "b2": torch.randn(experts, hidden) / 2}
    return {name: tensor.to(dtype) for name, tensor in inputs.items()} | {"activation": activation}


def make_moe(tokens, hidden, intermediate, experts, top_k, dtype=torch.bfloat16, **options):
    inputs = make_layer(tokens, hidden, intermediate, experts, dtype, **options)
    return inputs | {"logits": torch.randn(tokens, experts), "top_k": top_k}


def make_experts(tokens, hidden, intermediate, experts, top_k, dtype=torch.bfloat16, **options):
    """Ids may repeat within a token."""
    inputs = make_layer(tokens, hidden, intermediate, experts, dtype, **options)
    return inputs | {"weights": torch.rand(tokens, top_k) + 0.1, "ids": torch.randint(experts, (tokens, top_k))}


def assert_within_bound(actual, exact, plain, *, typical=0.0, roundings=1, dtype=None, name="result"):
    """Each row's error is at most twice that of plain PyTorch in the same dtype, both measured against float64.

    Plain PyTorch can be lucky, so its error counts as at least one rounding of the row, or 16 in fp32, where the order
    of a sum shows. A row of a few elements can cancel to nothing: `typical` is the size that they count as at least.
    """
    assert (actual.shape, actual.dtype) == (exact.shape, plain.dtype), name
    dtype = dtype or actual.dtype
    actual, exact, plain = (torch.atleast_1d(t.detach().cpu().double()) for t in (actual, exact, plain))
    rounding = roundings * torch.finfo(dtype).eps / 2 * (16 if dtype == torch.float32 else 1)
    size = exact.norm(dim=-1) + typical * exact.shape[-1] ** 0.5
    error, bound = (actual - exact).norm(dim=-1), 2 * torch.maximum((plain - exact).norm(dim=-1), rounding * size)
    wrong = ~(error <= bound)
    assert not wrong.any(), (
        f"{name}: rows {wrong.nonzero()[:8].tolist()} err by {error[wrong][:8]} > {bound[wrong][:8]}"
    )


def rounds_to_fp8(inputs):
    """Whether the chosen back end may round activations to FP8 for these weights."""
    weights = inputs.get("w1", inputs.get("b"))
    return _dispatch._backend.startswith("hopper") and getattr(weights, "element", None) == "fp8"


def through_fp8(rows):
    """Dynamic quantisation of activations, in groups of 128 channels. The gradient passes unchanged."""
    groups = torch.nn.functional.pad(rows.detach().float(), (0, -rows.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-4) / 448
    rounded = ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, : rows.shape[1]]
    return rounded.to(rows.dtype) + (rows - rows.detach())


def plain_pytorch(operator, inputs):
    """The reference in the inputs' dtype, by the usual recipe for FP8 tensor cores where the back end uses those."""
    function = getattr(reference, operator)
    if not rounds_to_fp8(inputs):
        return function
    if operator == "grouped_gemm":
        return lambda a, **rest: function(through_fp8(a), **rest)

    def layer(x, activation, interleaved=False, **rest):
        return function(
            through_fp8(x), activation=lambda p: through_fp8(reference.activate(p, activation, interleaved)), **rest
        )

    return layer


def check(operator, device, inputs, **bound):
    """Runs the operator of that name, compares it with the reference, and returns its result."""
    actual = getattr(moesaic, operator)(**to(device, inputs))
    exact, plain = getattr(reference, operator)(**widened(inputs)), plain_pytorch(operator, inputs)(**inputs)
    assert_within_bound(actual, exact, plain, **bound)
    return actual.cpu()


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    a, b = (t.detach().cpu().flatten().clone(memory_format=torch.contiguous_format) for t in (a, b))
    assert a.numel() == 0 or torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@contextlib.contextmanager
def guarded(rows, columns, dtype, device):
    """Yields an output full of NaN, with bands on all four sides that must come back untouched."""
    memory = torch.full((rows + 16, columns + 16), 7.0, dtype=dtype, device=device)
    yield memory[8:-8, 8:-8].fill_(torch.nan)
    bands = memory.clone()
    bands[8:-8, 8:-8] = 7
    assert (bands == 7).all(), "wrote outside the output"


def gradients(function, inputs, names=None, d_out=None):
    """The gradients of the floating-point inputs, for an incoming one that depends only on the output's shape."""
    names = names or [name for name, v in inputs.items() if isinstance(v, Tensor) and v.is_floating_point()]
    leaves = {name: inputs[name].detach().requires_grad_() for name in names}
    y = function(**inputs | leaves)
    if d_out is None:
        d_out = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    y = y if y.requires_grad else y.requires_grad_()  # the reference, when no token reaches an expert
    found = torch.autograd.grad(y, list(leaves.values()), to(y.device, d_out).to(y.dtype), materialize_grads=True)
    return dict(zip(names, found, strict=True))


def check_gradients(operator, device, inputs, typical=0.0, roundings=1):
    """Compares each gradient with that of the reference, and returns them."""
    actual = gradients(getattr(moesaic, operator), to(device, inputs))
    exact = gradients(getattr(reference, operator), widened(inputs))
    plain = gradients(plain_pytorch(operator, inputs), inputs)
    for name, truth in exact.items():
        size = typical + (truth.square().mean().sqrt().item() if truth.numel() else 0)
        # A token has only a few of these, each of them a long sum that cancels.
        shape = (-1,) if name in ("weights", "logits") else truth.shape
        if name in ("w1", "w2") and 0 < truth.shape[2] < 8:  # so short a row leaves the plain error to luck
            shape = (len(truth), truth.shape[1] * truth.shape[2])
        trio = (t.reshape(shape) for t in (actual[name], truth, plain[name]))
        assert_within_bound(*trio, typical=size, roundings=roundings, dtype=inputs["x"].dtype, name=name)
        if name in ("w1", "w2", "b1", "b2") and truth.numel():
            assert (actual[name].cpu()[(truth == 0).flatten(1).all(1)] == 0).all(), f"{name} of an empty expert"
    return {name: gradient.cpu() for name, gradient in actual.items()}


def every_operator(x, w1, w2, logits, top_k, activation):
    weights, ids = moesaic.route(logits, top_k)
    p = moesaic.permute(x, ids, len(w1))
    hidden = moesaic.activate(moesaic.grouped_gemm(p.rows, w1.mT, p.counts), activation)
    by_steps = moesaic.unpermute(moesaic.grouped_gemm(hidden, w2.mT, p.counts), p.row_map, weights)
    return torch.stack([by_steps, moesaic.experts(x, w1, w2, weights, ids), moesaic.moe(x, w1, w2, logits, top_k)])


def check_permute(device, inputs):
    actual, expected = moesaic.permute(**to(device, inputs)), reference.permute(**inputs)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_same_bits(ours[: len(theirs)], theirs)
            assert_same_bits(ours[len(theirs) :], torch.zeros_like(ours[len(theirs) :]))
    return actual


def make_product(counts, inner, outputs, dtype=torch.bfloat16, spare_rows=0):
    return {
        "a": integers(sum(counts) + spare_rows, inner, dtype=dtype),
        "b": integers(len(counts), inner, outputs, dtype=dtype),
        "bias": integers(len(counts), outputs, dtype=dtype, limit=8),
        "counts": torch.tensor(counts, dtype=torch.int32),
    }


def check_exact_product(device, inputs):
    """Sums of small integers are exact in fp32, so the result is the true one rounded once."""
    expected = reference.grouped_gemm(**widened(inputs)).to(inputs["a"].dtype)
    with guarded(*expected.shape, expected.dtype, device) as out:
        moesaic.grouped_gemm(**to(device, inputs), out=out)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0)
