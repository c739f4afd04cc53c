import pytest
import torch

import moesaic
from helpers import ACTIVATIONS, CUSTOM_ACTIVATION, DTYPES, LAYOUTS, check, guarded, laid_out, name_of
from moesaic import reference


@pytest.mark.parametrize("activation", [*ACTIVATIONS, pytest.param(CUSTOM_ACTIVATION, id="custom")])
def test_each_value(device, activation):
    """From the smallest values to those far past every limit."""
    sizes = torch.logspace(-6, 2.5, 100)
    gate = torch.cat([-sizes, torch.zeros(1), sizes]).repeat(8, 1)
    p = torch.cat([gate, gate.flatten()[torch.randperm(gate.numel())].view_as(gate)], dim=1)
    expected = reference.activate(p.double(), activation).float()
    scale = gate.abs().clamp(max=1) * p[:, 201:].abs().clamp(min=1) if expected.shape == gate.shape else p.abs()
    assert (
        (moesaic.activate(p.to(device), activation).cpu() - expected).abs() <= 1e-5 * expected.abs() + 2e-6 * scale
    ).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (3, 1), (5, 37), (70, 704)])
def test_any_size(device, dtype, interleaved, rows, width):
    inputs = {"p": torch.randn(rows, 2 * width).to(dtype), "activation": "swiglu_oai", "interleaved": interleaved}
    y = check("activate", device, inputs)
    with guarded(rows, width, dtype, device) as out:
        moesaic.activate(inputs["p"].to(device), "swiglu_oai", interleaved, out=out)
    assert torch.equal(out.cpu(), y)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(device, layout):
    check("activate", device, {"p": laid_out(torch.randn(6, 64).bfloat16(), layout), "activation": "swiglu"})


def test_leading_axes(device):
    check("activate", device, {"p": torch.randn(2, 3, 16), "activation": "geglu"})


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_limits_keep_nan(device, activation):
    y = moesaic.activate(torch.tensor([[torch.nan, 1], [1, torch.nan]], device=device), activation)
    assert y.isnan().any(dim=1).all()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_named_activation_has_the_constants_of_its_name(name):
    p = 20 * torch.randn(50, 20).double()
    torch.testing.assert_close(
        reference.activate(p, moesaic.Activation.named(name)), reference.activate(p, name), rtol=1e-5, atol=1e-7
    )
