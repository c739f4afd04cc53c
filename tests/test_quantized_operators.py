"""Every format in every operator that takes weights, on every back end."""

import dataclasses

import pytest
import torch

import moesaic
from helpers import assert_same_bits, check, laid_out, make_experts, make_moe, name_of, to
from moesaic import QuantizedWeight

FORMATS = ["fp8_block", "fp8_block_ue8m0", "fp8", "fp8_tensor", "mxfp4", "nvfp4", "int4", "int8"]
SCHEMES = [*FORMATS, "int4+zeros", "int8+zeros"]


def quantize(w, scheme, parts=1):
    """Rows and columns differ in size, so that a scale from the wrong block shows."""
    name, _, zeros = scheme.partition("+")
    experts, rows, columns = w.shape
    row_sizes = 2.0 ** torch.randint(-1, 2, (experts, rows // 32 + 1, 1)).repeat_interleave(32, 1)[:, :rows]
    column_sizes = 2.0 ** torch.randint(-1, 1, (columns // 16 + 1,)).repeat_interleave(16)[:columns]
    options = {"symmetric": False, "group_size": 64} if zeros else {}
    return moesaic.quantize((w * row_sizes * column_sizes).to(w.dtype), name, parts=parts, **options)


def with_quantized(inputs, scheme, parts=2):
    return inputs | {"w1": quantize(inputs["w1"], scheme, parts), "w2": quantize(inputs["w2"], scheme)}


@pytest.mark.tiles
@pytest.mark.parametrize("element", ["fp8", "int8", "fp4", "int4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=name_of)
def test_every_code_decodes_exactly(device, element, dtype):
    data = torch.stack([torch.arange(256).roll(row) for row in range(128)]).to(torch.uint8)[None]
    if element == "fp8":
        data = data.masked_fill(data & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
    data = data.view(torch.int8) if element == "int8" else data
    columns, block = (512, 32) if element.endswith("4") else (256, 128)
    scales = 2.0 ** torch.randint(-2, 3, (1, 128, columns // block))
    scales = scales.to(torch.float8_e8m0fnu if element == "fp4" else torch.bfloat16)
    b = QuantizedWeight(data, element, scales, block_columns=block).mT
    a, counts = torch.eye(columns, dtype=dtype), torch.tensor([columns])
    actual = moesaic.grouped_gemm(a.to(device), b.to(device), counts.to(device))
    assert torch.equal(actual.cpu(), b.dequantize(dtype)[0])


@pytest.mark.tiles
@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.float8_e4m3fn], ids=name_of)
@pytest.mark.parametrize("dtype, binades", [(torch.bfloat16, (-94, 33)), (torch.float16, (-14, 15))], ids=str)
@pytest.mark.parametrize("block, offset, spare", [(32, 0, 0), (16, 0, 0), (16, 0, 1), (32, 16, 0)])
def test_every_scale_of_one_byte_applies_exactly(device, scale_dtype, dtype, binades, block, offset, spare):
    """Each row has another scale in one block, and ones elsewhere. A `spare` byte makes every other row unaligned."""
    columns = 160
    blocks = (columns + offset + block - 1) // block
    values = torch.arange(256, dtype=torch.uint8).view(scale_dtype).float()
    values[(values != 0) & (values.abs() < 2.0 ** binades[0]) | (values.abs() > 2.0 ** binades[1])] = 1
    scales = torch.ones(1, 256, blocks + spare)
    scales[0, torch.arange(256), torch.arange(256) % blocks] = values
    ones = torch.full((1, 256, columns // 2), 0x22, dtype=torch.uint8, device=device)
    stored = scales.to(scale_dtype).to(device)[..., :blocks]
    b = QuantizedWeight(ones, "fp4", stored, block_columns=block, column_offset=offset).mT
    a, counts = torch.eye(columns, dtype=dtype, device=device), torch.tensor([columns], device=device)
    expected = scales[0].T.repeat_interleave(block, 0)[offset : offset + columns].to(dtype)
    expected[:, values.isnan()] = torch.nan
    torch.testing.assert_close(moesaic.grouped_gemm(a, b, counts).cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("element, zero", [("fp4", 0), ("int4", 8)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=name_of)
@pytest.mark.parametrize("binades", [1, 8, 12, 24])
def test_a_lone_row_loses_no_bit_beside_larger_inputs(device, element, zero, dtype, binades):
    """Each output is one input times one code."""
    experts, size = 32, 160
    a = torch.randn(experts, size) * 2.0 ** -torch.randint(binades, (experts, size))
    a[:2, ::8] = torch.tensor([[1.0], [-1.0]]) * (8 - 4 * torch.finfo(dtype).eps)  # the ends of a binade
    codes = torch.full((experts, size, size), zero, dtype=torch.uint8)
    codes.diagonal(dim1=1, dim2=2).random_(16)
    data = codes[..., ::2] | codes[..., 1::2] << 4
    b = QuantizedWeight(data, element, torch.ones(experts, size, size // 32).bfloat16(), block_columns=32).mT
    actual = moesaic.grouped_gemm(**to(device, {"a": a.to(dtype), "b": b, "counts": torch.ones(experts).long()}))
    assert torch.equal(actual.cpu(), a.to(dtype) * b.dequantize(dtype).diagonal(dim1=1, dim2=2))


@pytest.mark.parametrize("scheme", ["mxfp4", "int4"])
def test_a_lone_row_passes_on_infinity_and_nan(device, scheme):
    a = torch.randn(3, 128)
    a[:, 70] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    b = moesaic.quantize(torch.ones(3, 64, 128).bfloat16(), scheme).mT
    y = moesaic.grouped_gemm(**to(device, {"a": a.bfloat16(), "b": b, "counts": torch.ones(3).long()}))
    assert y[0].isposinf().all() and y[1].isneginf().all() and y[2].isnan().all()


@pytest.mark.parametrize("rows", [1, 40])
def test_an_fp8_nan_reaches_its_own_output_only(device, rows):
    data = torch.full((1, 128, 128), 0x38, dtype=torch.uint8)  # ones
    data[0, 3, 70], data[0, 100, 5] = 0x7F, 0xFF
    b = QuantizedWeight.from_fp8(data.view(torch.float8_e4m3fn), torch.ones(1, 1, 1)).mT
    y = moesaic.grouped_gemm(
        **to(device, {"a": torch.ones(rows, 128).bfloat16(), "b": b, "counts": torch.tensor([rows])})
    )
    assert y.isnan().all(0).nonzero().flatten().tolist() == [3, 100] and (y[~y.isnan()] == 128).all()


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int4+zeros", "int8"])
@pytest.mark.parametrize("size", [2.0**-100, 1, 2.0**70])
@pytest.mark.parametrize("outlier", [1, 2**6, 2**8, 2**12, 2**20])
@pytest.mark.parametrize("apart", [2, 40])
def test_an_outlier_with_zero_weights_costs_its_neighbours_nothing(device, scheme, size, outlier, apart):
    a, w = torch.randn(3, 128) * size, torch.randn(2, 64, 128)
    a[:, 5::apart], w[..., 5::apart] = outlier * size, 0
    b = quantize(w.bfloat16(), scheme).mT
    check("grouped_gemm", device, {"a": a.bfloat16(), "b": b, "counts": torch.tensor([1, 2])})


@pytest.mark.tiles
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "tokens, hidden, intermediate", [(1, 256, 128), (5, 256, 192), (70, 384, 96), (3, 70, 38), (5, 80, 48)]
)
def test_layer(device, scheme, tokens, hidden, intermediate):
    check("moe", device, with_quantized(make_moe(tokens, hidden, intermediate, 4, 2), scheme))


@pytest.mark.tiles
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=name_of)
def test_layer_in_other_dtypes(device, scheme, dtype):
    check("experts", device, with_quantized(make_experts(9, 128, 128, 3, 2, dtype=dtype), scheme))


@pytest.mark.tiles
@pytest.mark.parametrize("scheme", FORMATS)
@pytest.mark.parametrize("activation, interleaved", [("swiglu_oai", True), ("relu2", False)])
def test_biases_and_layouts_with_2880_inputs(device, scheme, activation, interleaved):
    inputs = make_experts(3, 2880, 64, 2, 2, activation=activation, biases=True) | {"interleaved": interleaved}
    check("experts", device, with_quantized(inputs, scheme, parts=1))


@pytest.mark.tiles
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("stored", ["[E, N, K]", "[E, K, N]"])
def test_grouped_gemm(device, scheme, stored):
    w = torch.randn(4, 200, 288).bfloat16()
    b = quantize(w, scheme).mT if stored == "[E, N, K]" else quantize(w.mT, scheme, parts=2)
    inputs = {"a": torch.randn(90, 288).bfloat16(), "b": b, "bias": torch.randn(4, 200).bfloat16()}
    check("grouped_gemm", device, inputs | {"counts": torch.tensor([3, 0, 70, 17])})


@pytest.mark.tiles
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("ranks", [2, 8])
def test_shards_that_cut_blocks(device, scheme, ranks):
    inputs = with_quantized(make_experts(5, 128, 464 * ranks // 2, 2, 2), scheme)
    for rank in (1, ranks - 1):
        shards = {"w1": inputs["w1"].shard(1, rank, ranks, gated=True), "w2": inputs["w2"].shard(2, rank, ranks)}
        check("experts", device, inputs | shards)


def test_shards_of_232_sum_to_the_whole(device):
    inputs = to(device, with_quantized(make_experts(5, 64, 1856, 2, 2, torch.float32), "nvfp4"))
    w1, w2 = inputs["w1"], inputs["w2"]
    shards = [{"w1": w1.shard(1, rank, 8, gated=True), "w2": w2.shard(2, rank, 8)} for rank in range(8)]
    total = sum(moesaic.experts(**inputs | shard) for shard in shards)
    torch.testing.assert_close(total, moesaic.experts(**inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scheme", ["fp8_block", "nvfp4", "int4+zeros"])
@pytest.mark.parametrize("layout", ["transposed", "padded", "unaligned", "strided"])
def test_any_strides(device, scheme, layout):
    def rearranged(q):
        def move(t):
            bits = t.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[t.itemsize])
            return to(device, laid_out(bits, layout)).view(t.dtype)

        fields = {name: move(value) for name, value in vars(q).items() if isinstance(value, torch.Tensor)}
        return dataclasses.replace(q, **fields)

    inputs = with_quantized(make_experts(5, 256, 128, 3, 2), scheme)
    dense = moesaic.experts(**to(device, inputs)).float()
    other = moesaic.experts(**to(device, inputs) | {name: rearranged(inputs[name]) for name in ("w1", "w2")}).float()
    assert (other - dense).norm() <= (0.1 if scheme == "fp8_block" else 0.01) * dense.norm()


@pytest.mark.parametrize("scheme", FORMATS)
def test_zero_weights_and_tokens_give_zeros(device, scheme):
    inputs = make_experts(4, 256, 128, 2, 1) | {"ids": torch.tensor([[0], [1], [1], [0]])}
    inputs["w1"][0], inputs["w2"][0], inputs["x"][1] = 0, 0, 0
    y = moesaic.experts(**to(device, with_quantized(inputs, scheme))).cpu()
    assert (y[[0, 1, 3]] == 0).all() and y[2].isfinite().all() and y[2].any()


@pytest.mark.parametrize("scheme", ["fp8_block", "fp8", "mxfp4"])
def test_padding_rows_reach_no_other_token(device, scheme):
    inputs = with_quantized(make_moe(8, 256, 128, 8, 2), scheme)
    results = []
    for padding in ([0.0] * 3, [torch.nan, torch.inf, -torch.inf]):
        inputs["x"][5:] = inputs["logits"][5:] = torch.tensor(padding)[:, None]
        results.append(moesaic.moe(**to(device, inputs))[:5])
    assert_same_bits(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", FORMATS)
@pytest.mark.parametrize("tokens, top_k", [(64, 2), (30_000, 1)])
def test_a_token_has_the_same_bits_in_any_batch(device, scheme, tokens, top_k):
    inputs = to(device, with_quantized(make_moe(tokens, 256, 256, 4, top_k), scheme))
    alone = moesaic.moe(**inputs | {"x": inputs["x"][-8:], "logits": inputs["logits"][-8:]})
    assert_same_bits(alone, moesaic.moe(**inputs)[-8:])


@pytest.mark.gpu
@pytest.mark.tiles
@pytest.mark.parametrize("scheme", ["fp8_block", "mxfp4", "nvfp4", "int4+zeros", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
def test_an_expert_gives_the_same_bits_for_any_count_of_rows(device, scheme, dtype):
    """The count decides how many sweeps load the rows, and which instruction multiplies them."""
    counts = torch.arange(1, 41)
    rows = torch.cat([torch.arange(count) for count in counts])
    one = quantize(torch.randn(1, 264, 672).to(dtype), scheme)
    fields = {name: value for name, value in vars(one).items() if isinstance(value, torch.Tensor)}
    b = dataclasses.replace(one, **{name: torch.cat([value] * 40) for name, value in fields.items()})
    a = torch.randn(40, 672).to(dtype)[rows]
    y = moesaic.grouped_gemm(**to(device, {"a": a, "b": b.mT, "counts": counts}))
    assert_same_bits(y, y[-40:][rows])


@pytest.mark.gpu
@pytest.mark.best_backend
@pytest.mark.parametrize("scheme", ["plain", "fp8_block", "fp8", "nvfp4", "int4+zeros"])
@pytest.mark.parametrize("activation, interleaved", [("swiglu", False), ("swiglu_oai", True), ("relu2", False)])
def test_every_small_batch_has_the_bits_of_a_large_one(device, scheme, activation, interleaved):
    """How many rows of the weights a tile has depends on the number of tokens, and so does how these are loaded."""
    inputs = make_moe(1200, 1312, 736, 16, 1, activation=activation, biases=True) | {"interleaved": interleaved}
    inputs["logits"][:, 3] += 1.5
    inputs = to(device, inputs if scheme == "plain" else with_quantized(inputs, scheme))
    together = moesaic.moe(**inputs)
    for tokens in (*range(1, 17), 24, 33, 48, 64, 100, 200):
        alone = moesaic.moe(**inputs | {name: inputs[name][:tokens] for name in ("x", "logits")})
        assert_same_bits(alone, together[:tokens])


@pytest.mark.gpu
@pytest.mark.best_backend
@pytest.mark.parametrize("name", FORMATS)
def test_quantize_on_a_gpu(device, name):
    w = torch.randn(3, 192, 200).bfloat16()
    on_cpu, on_gpu = (moesaic.quantize(t, name, parts=2).dequantize() for t in (w, w.to(device)))
    assert on_gpu.is_cuda
    # A GPU divides by multiplying with a reciprocal, which can move a tie.
    assert (~torch.isclose(on_gpu.cpu(), on_cpu, rtol=0.01)).float().mean() < 0.01


@pytest.mark.best_backend
@pytest.mark.parametrize(
    "field, value, message",
    [
        ("parts", 3, r"w1\.parts is 3, expected a divisor"),
        ("parts", 1, r"w1\.scales has shape \[2, 4, 1\], expected \[E=2, row blocks=3"),
        ("block_rows", 0, r"w1\.block_rows is 0"),
        ("block_columns", 64, r"w1\.scales has shape"),
        ("column_offset", 128, r"w1\.column_offset is 128"),
        ("row_offset", -1, r"w1\.row_offset is -1"),
        ("element", "int8", "w1 has dtype float8_e4m3fn, expected int8"),
        ("scales", None, r"w1\.scales is missing"),
        ("zeros", torch.zeros(2, 4, 1, dtype=torch.int8), r"w1\.zeros is given"),
        ("global_scales", torch.ones(2, 1), r"w1\.global_scales has shape"),
    ],
)
def test_the_library_checks_for_itself(device, field, value, message):
    """C++ callers have no QuantizedWeight to check for them."""
    inputs = to(device, with_quantized(make_experts(2, 128, 160, 2, 1), "fp8_block"))
    object.__setattr__(inputs["w1"], field, to(device, value))
    with pytest.raises(ValueError, match=message):
        moesaic.experts(**inputs)
