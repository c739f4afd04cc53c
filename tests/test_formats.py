"""What the bytes of each format mean, and what `quantize` makes. No kernel runs here."""

import dataclasses

import pytest
import torch

import moesaic
from moesaic import QuantizedWeight, quantized, quantizer
from moesaic.quantizer import FORMATS

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def raw(text, *shape, dtype=torch.uint8):
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8).view(dtype).view(*shape)


def full(value, *shape, dtype=torch.float32):
    return torch.full(shape, value, dtype=dtype)


WORD = raw("31 7A 80 F9", 1, 1, 1, dtype=torch.int32)
FP4 = raw("21 F7 9C", 1, 1, 3)
IN_ORDER = [-3.5, -2.5, 1, -0.5, -4, 0, 0.5, 3.5]
NVFP4 = [0.09375, 0.1875, 1.125, -1.125, -0.375, -0.09375]
EXAMPLES = {
    "fp8 block": (
        lambda: QuantizedWeight.from_fp8(raw("38 C4 7E 01", 1, 1, 4, dtype=E4M3), full(0.25, 1, 1, 1)),
        [0.25, -0.75, 112, 2**-11],
    ),
    "fp8 block, e8m0": (
        lambda: QuantizedWeight.from_fp8(raw("38 C4 7E 01", 1, 1, 4, dtype=E4M3), raw("7D", 1, 1, 1)),
        [0.25, -0.75, 112, 2**-11],
    ),
    "fp8 per channel": (
        lambda: QuantizedWeight.from_fp8(raw("38 C4 38 C4", 1, 2, 2, dtype=E4M3), torch.tensor([[[0.5], [2]]]), None),
        [0.5, -1.5, 2, -6],
    ),
    "fp8 per tensor": (
        lambda: QuantizedWeight.from_fp8(raw("38 C4 38 C4", 1, 2, 2, dtype=E4M3), full(0.5, 1), None),
        [0.5, -1.5, 0.5, -1.5],
    ),
    "mxfp4": (lambda: QuantizedWeight.from_mxfp4(FP4, raw("7D", 1, 1, 1)), [0.125, 0.25, 1.5, -1.5, -0.5, -0.125]),
    "mxfp4 in int8": (
        lambda: QuantizedWeight.from_mxfp4(FP4.view(torch.int8), raw("7D", 1, 1, 1, dtype=E8M0)),
        [0.125, 0.25, 1.5, -1.5, -0.5, -0.125],
    ),
    "nvfp4, ModelOpt": (
        lambda: QuantizedWeight.from_nvfp4(FP4, raw("2C", 1, 1, 1, dtype=E4M3), weight_scale_2=full(0.5, 1)),
        NVFP4,
    ),
    "nvfp4, compressed-tensors": (
        lambda: QuantizedWeight.from_nvfp4(FP4, raw("2C", 1, 1, 1, dtype=E4M3), weight_global_scale=full(2, 1, 1)),
        NVFP4,
    ),
    "int4, compressed-tensors": (lambda: QuantizedWeight.from_packed(WORD, full(0.5, 1, 1, 1)), IN_ORDER),
    "int4, GPTQ": (
        lambda: QuantizedWeight.from_gptq(
            WORD.expand(1, 1, 8), full(0.5, 1, 1, 8), full(0x77777777, 1, 1, 1, dtype=torch.int32)
        ),
        IN_ORDER * 8,
    ),
    "int4, AWQ": (
        lambda: (
            QuantizedWeight.from_awq(
                WORD.expand(1, 2, 1), full(0.5, 1, 1, 8), raw("88 88 88 88", 1, 1, 1, dtype=torch.int32)
            ).mT
        ),
        [-3.5, -4, -2.5, 0, 1, 0.5, -0.5, 3.5] * 2,
    ),
    "int8": (
        lambda: QuantizedWeight.from_int8(raw("7F 80 FE 05", 1, 1, 4, dtype=torch.int8), full(0.125, 1, 1, 1)),
        [15.875, -16, -0.25, 0.625],
    ),
    "int8, packed": (
        lambda: QuantizedWeight.from_packed(
            raw("FF 00 7E 85", 1, 1, 1, dtype=torch.int32), full(0.125, 1, 1, 1), bits=8
        ),
        [15.875, -16, -0.25, 0.625],
    ),
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_worked_examples(example):
    make, values = EXAMPLES[example]
    assert make().dequantize().flatten().tolist() == values


def words(values, bits):
    """Packs the last axis into int32, first value lowest."""
    shifted = values.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).to(torch.int32)


@pytest.mark.parametrize("layout, bits", [("gptq", 4), ("gptq", 8), ("gptq_v2", 4), ("awq", 4)])
def test_conversion_is_lossless(layout, bits):
    codes, zeros = torch.randint(2**bits, (2, 16, 80)), torch.randint(2**bits, (2, 16, 3))
    zeros[0, 0, 0] = 0  # which GPTQ stores as all ones
    scales = torch.rand(2, 16, 3).half()
    group = torch.arange(80) // 32
    if layout == "awq":
        shuffled = (t.mT.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(2) for t in (codes, zeros))
        qweight, qzeros = (words(t, 4) for t in shuffled)
        weight = QuantizedWeight.from_awq(qweight, scales.mT, qzeros, group_size=32)
    else:
        qzeros = words(zeros.mT if layout == "gptq_v2" else (zeros.mT - 1) % 2**bits, bits)
        tensors = words(codes, bits).mT.contiguous(), scales.mT, qzeros, group.expand(2, -1)
        weight = QuantizedWeight.from_gptq(*tensors, bits=bits, group_size=32, v2=layout == "gptq_v2")
    assert torch.equal(weight.dequantize(), (codes - zeros[..., group]) * scales[..., group].float())


def test_wrapping_copies_nothing():
    data, exponents = torch.randint(256, (2, 4, 2, 16), dtype=torch.uint8), full(127, 2, 4, 2, dtype=torch.uint8)
    flat, scales = data.flatten(2), torch.ones(2, 4, 1)
    for weight, own_scales in [
        (QuantizedWeight.from_mxfp4(data, exponents), exponents),
        (QuantizedWeight.from_fp8(flat.view(E4M3), scales, None), scales),
        (QuantizedWeight.from_int8(flat.view(torch.int8), scales), scales),
        (QuantizedWeight.from_packed(flat.view(torch.int32), scales, group_size=64), scales),
    ]:
        assert (weight.data.data_ptr(), weight.scales.data_ptr()) == (data.data_ptr(), own_scales.data_ptr())


# Half of the widest step between codes, as a share of the largest magnitude that shares a scale.
WORST_ERROR = {"fp8": 1 / 16, "mxfp4": 1 / 4, "nvfp4": 0.19, "int4": 1.07 / 15, "int8": 1.01 / 255}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("parts", [1, 2])
def test_quantize_rounds_to_nearest_in_ragged_blocks(name, parts):
    w = (torch.randn(2, 192, 200) * 2.0 ** torch.randint(-3, 3, (2, 192, 1))).bfloat16()
    q = moesaic.quantize(w, name, parts=parts)
    assert q.shape == w.shape
    matrices = w.float().view(2 * parts, 1, -1, 200)
    block = (q.block_rows, q.block_columns)
    largest = torch.nn.functional.max_pool2d(matrices.abs(), block, ceil_mode=True)
    largest = largest.repeat_interleave(block[0], 2).repeat_interleave(block[1], 3)[..., : 192 // parts, :200]
    assert ((q.dequantize() - w).abs() <= WORST_ERROR[name.split("_")[0]] * largest.reshape(w.shape)).all()


def test_fp4_ties_go_to_even_codes():
    w = torch.tensor([[[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.26, -2.6]]])
    assert moesaic.quantize(w, "mxfp4").dequantize().flatten().tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -3]


@pytest.mark.parametrize("name, levels", [("int4", 15), ("int8", 255)])
def test_zero_points_use_the_whole_range(name, levels):
    w = torch.rand(2, 8, 64).half() * torch.tensor([1.0, -1.0]).half().view(2, 1, 1)
    q = moesaic.quantize(w, name, group_size=16, symmetric=False)
    assert (q.dequantize() - w).abs().max() <= 0.51 / levels


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype, tiny", [(torch.bfloat16, 1e-30), (torch.float16, 2e-7), (torch.float32, 1e-44)])
def test_zero_tiny_and_nan_blocks(name, dtype, tiny):
    w = torch.randn(4, 2, 256)
    w[0], w[1, 0], w[2], w[3, 0, 0] = 0, 0, tiny, torch.nan
    w = w.to(dtype)
    q = moesaic.quantize(w, name)
    values = q.dequantize(torch.float64)
    assert q.scales[:3].float().isfinite().all()
    assert (values[0] == 0).all() and (values[1, 0] == 0).all()
    assert (values[2] - w[2].double()).abs().max() <= (0.2 if dtype != torch.float32 else 1) * w[2].double().max()
    assert values[3, 0, 0].isnan()


@pytest.mark.parametrize("name", FORMATS)
def test_chunks_and_strides_do_not_change_the_result(name, monkeypatch):
    w = torch.randn(3, 64, 600).bfloat16().mT
    whole = moesaic.quantize(w.contiguous(), name, parts=2).dequantize()
    for module in (quantized, quantizer):
        monkeypatch.setattr(module, "chunks", lambda n, _: [slice(i, min(i + 2, n)) for i in range(0, n, 2)])
    assert torch.equal(moesaic.quantize(w, name, parts=2).dequantize(), whole)


def test_a_shard_that_cuts_a_block_keeps_its_scales():
    q = QuantizedWeight.from_fp8(torch.ones(1, 384, 4).to(E4M3), torch.tensor([[[1.0], [2], [4]]]))
    assert q.shard(1, 0, 2).dequantize()[0, :, 0].tolist() == [1] * 128 + [2] * 64
    assert q.shard(1, 1, 2).dequantize()[0, :, 0].tolist() == [2] * 64 + [4] * 128


@pytest.mark.parametrize("name", FORMATS)
def test_views_match_those_of_the_plain_tensor(name):
    options = {"symmetric": False} if name.startswith("int") else {}
    q = moesaic.quantize(torch.randn(3, 400, 300), name, parts=2, **options)
    w = q.dequantize()
    assert torch.equal(q[1:].mT.dequantize(), w[1:].mT)
    assert torch.equal(q.narrow(2, 70, 200).narrow(-1, 60, 100).clone().dequantize(), w[..., 130:230])
    assert torch.equal(q.mT.narrow(2, 310, 80).dequantize(), w.mT[..., 310:390])
    for rank in range(2):
        share = w.unflatten(1, (2, 2, 100))[:, :, rank].flatten(1, 2)
        assert torch.equal(q.shard(1, rank, 2, gated=True).dequantize(), share)
        assert torch.equal(q.mT.shard(2, rank, 2, gated=True).dequantize(), share.mT)


@pytest.mark.parametrize("name", FORMATS)
def test_concatenated_gate_and_up_keep_their_own_scales(name):
    gate, up = (moesaic.quantize(torch.randn(2, 96, 64) * size, name) for size in (1, 100))
    both = QuantizedWeight.concatenate([gate, up])
    assert torch.equal(both.dequantize(), torch.cat([gate.dequantize(), up.dequantize()], 1))


def fp8():
    return moesaic.quantize(torch.ones(2, 384, 256), "fp8_block")


def nvfp4():
    return moesaic.quantize(torch.ones(2, 8, 36), "nvfp4", parts=2)


def gptq(**options):
    return QuantizedWeight.from_gptq(
        WORD.expand(1, 1, 8), full(1, 1, 2, 8), WORD.expand(1, 2, 1), group_size=4, **options
    )


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: moesaic.quantize(torch.ones(1, 2, 2), "fp6"), "format is 'fp6'"),
        (lambda: moesaic.quantize(torch.ones(2, 2), "fp8"), r"w has shape \[2, 2\]"),
        (lambda: moesaic.quantize(torch.ones(1, 2, 3), "int4"), "3 columns"),
        (lambda: moesaic.quantize(torch.ones(1, 2, 2).int(), "int8"), "w has dtype"),
        (lambda: moesaic.quantize(torch.ones(1, 2, 2), "mxfp4", group_size=16), "group_size"),
        (lambda: moesaic.quantize(torch.ones(1, 3, 2), "fp8", parts=2), "parts is 2"),
        (lambda: dataclasses.replace(fp8(), parts=2), r"scales has shape \[2, 3, 2\], expected \[2, 4, 2\]"),
        (lambda: dataclasses.replace(fp8(), row_offset=128), "row_offset"),
        (lambda: dataclasses.replace(fp8(), element="int8"), "data has dtype"),
        (lambda: dataclasses.replace(fp8(), zeros=fp8().scales.char()), "no zero points"),
        (lambda: dataclasses.replace(fp8(), scales=fp8().scales.to("meta")), "scales is on meta"),
        (lambda: QuantizedWeight.from_fp8(fp8().data, fp8().scales, None), "one for each row"),
        (lambda: QuantizedWeight.from_fp8(fp8().data.to(torch.float8_e5m2), fp8().scales), "float8_e5m2"),
        (lambda: QuantizedWeight.from_fp8(fp8().data, torch.ones(2, 128), None), "one for each row"),
        (lambda: QuantizedWeight.from_nvfp4(nvfp4().data, nvfp4().scales), "exactly one"),
        (lambda: gptq(g_idx=torch.tensor([[0, 1] * 4])), "g_idx"),
        (lambda: gptq(bits=3), "3-bit"),
        (lambda: nvfp4().shard(2, 1, 4), r"shard of columns \[9, 18\) splits a byte"),
        (lambda: nvfp4().narrow(1, 2, 4), "spans two parts"),
        (lambda: nvfp4().shard(2, 0, 5), "shard 0 of 5"),
        (lambda: QuantizedWeight.concatenate([fp8(), nvfp4()]), "cannot concatenate"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
