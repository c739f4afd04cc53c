"""torch.compile, and the registrations that it relies on."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import moesaic
from helpers import CUSTOM_ACTIVATION, assert_same_bits, gradients, make_moe, to
from moesaic import _ops

pytestmark = [pytest.mark.compile, pytest.mark.best_backend]


@pytest.fixture(autouse=True)
def fresh_compiler():
    """The compiler's caches do not notice a change to an operator."""
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def test_layer_is_one_graph_for_any_number_of_tokens(device):
    compiled = torch.compile(moesaic.moe, fullgraph=True, dynamic=True)
    for tokens in (7, 33, 1, 0):
        inputs = to(device, make_moe(tokens, 64, 40, 4, 2, biases=True))
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 33 else "default"):
            assert_same_bits(compiled(**inputs), moesaic.moe(**inputs))
            actual = gradients(compiled, inputs)
        for name, expected in gradients(moesaic.moe, inputs).items():
            assert_same_bits(actual[name], expected)


@pytest.mark.parametrize("activation", [CUSTOM_ACTIVATION, lambda p: p[:, ::2].sin()], ids=["custom", "callable"])
def test_quantised_weights(device, activation):
    inputs = make_moe(7, 64, 32, 4, 2) | {"activation": activation}
    inputs = to(device, inputs | {name: moesaic.quantize(inputs[name], "mxfp4") for name in ("w1", "w2")})
    compiled = torch.compile(moesaic.moe, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, inputs), gradients(moesaic.moe, inputs))


def test_out_and_gradient_buffers(device):
    inputs = to(device, make_moe(7, 64, 32, 4, 2))
    compiled = torch.compile(moesaic.moe, fullgraph=True, backend="aot_eager")
    out = torch.empty_like(inputs["x"])
    compiled(**inputs, out=out)
    assert_same_bits(out, moesaic.moe(**inputs))

    def accumulated(function):
        buffers = tuple(torch.ones_like(inputs[name], dtype=torch.float32) for name in ("w1", "w2"))
        return gradients(function, inputs | {"grad_buffers": buffers}), buffers

    torch.testing.assert_close(accumulated(compiled), accumulated(moesaic.moe))


def test_module(device):
    layer = moesaic.MoE(64, 32, 8, 2, score="sigmoid", selection_bias=True, shared_experts=1, device=device)

    def loss(x):
        y, stats = layer(x, return_stats=True)
        return y.sum() + stats.balance_loss + stats.z_loss

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (7, 33):
        x = torch.randn(2, length, 64, device=device)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), list(layer.parameters())) for f in (compiled, loss)))


class Recorder(TorchDispatchMode):
    """Keeps the last call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "moesaic":
            self.calls[function] = args
        return function(*args, **kwargs or {})


def every_registered_operator(x, w1, w2, b1, b2, router, top_k, activation):
    buffers = tuple(torch.zeros_like(w, dtype=torch.float32) for w in (w1, w2))
    options = {"activation": activation, "b1": b1, "b2": b2}
    y = moesaic.moe(x, w1, w2, router=router, top_k=top_k, grad_buffers=buffers, **options)
    weights, ids = moesaic.route(moesaic.router_logits(x, router), top_k)
    p = moesaic.permute(x, ids, len(w1), pad_to=2)
    hidden = moesaic.activate(moesaic.grouped_gemm(p.rows, w1.mT, p.counts, bias=b1), activation)
    y = y + moesaic.unpermute(moesaic.grouped_gemm(hidden, w2.mT, p.counts), p.row_map, weights)
    return y + moesaic.experts(x, w1, w2, weights, ids, **options)


def test_opcheck(device):
    inputs = to(device, make_moe(7, 16, 8, 4, 2, biases=True) | {"router": torch.randn(4, 16)})
    del inputs["logits"]
    with Recorder() as recorder:
        every_registered_operator(**inputs)
        gradients(every_registered_operator, inputs)
    operators = [value.registered for value in vars(_ops).values() if isinstance(value, _ops.Operator)]
    assert set(recorder.calls) == set(operators)

    for operator, args in recorder.calls.items():
        trained = "backward" not in operator.name()
        args = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), list(args))
        for argument, value in zip(operator._schema.arguments, args, strict=True):
            if trained and torch.is_tensor(value) and value.is_floating_point() and "buffer" not in argument.name:
                value.requires_grad_()
        torch.library.opcheck(operator, tuple(args))
