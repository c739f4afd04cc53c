"""`load_experts` on files that transformers and compressed-tensors wrote, and on broken ones."""

import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import moesaic

E, H, I = 4, 256, 128  # noqa: E741
MODULE = "model.layers.1.mlp.experts"
PROJECTIONS = {"gate_proj": (I, H), "up_proj": (I, H), "down_proj": (H, I)}


def write(folder, tensors, **config):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"num_experts": E, **config}))
    return folder


def separate(make, projections=PROJECTIONS):
    """The tensors of a checkpoint and the matrices that they stand for, from those of one projection."""
    tensors, matrices = {}, {name: [] for name in projections}
    for expert in range(E):
        for name, shape in projections.items():
            fields, matrix = make(torch.randn(shape).bfloat16() * (4 if name == "up_proj" else 1))
            tensors |= {f"{MODULE}.{expert}.{name}.{field}": tensor for field, tensor in fields.items()}
            matrices[name].append(matrix.float())
    gate, up, down = map(torch.stack, matrices.values())
    return tensors, (torch.cat([gate, up], 1), down)


def plain(w):
    return {"weight": w}, w


def assert_loads(folder, matrices, rtol=0.0):
    loaded = moesaic.load_experts(folder, 1)
    for weight, expected in zip(loaded[:2], matrices, strict=True):
        assert isinstance(weight, moesaic.QuantizedWeight)
        torch.testing.assert_close(weight.dequantize(), expected.float(), rtol=rtol, atol=0)
    return loaded


@pytest.mark.parametrize(
    "kind", ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "llama4", "dbrx", "nemotron_h", "longcat_flash"]
)
@pytest.mark.parametrize("original_format", [True, False])
def test_models_saved_by_transformers(tmp_path, kind, original_format):
    import models

    model = models.build(kind)
    model.save_pretrained(tmp_path, max_shard_size="20KB", save_original_format=original_format)
    name, module = [(name, module) for name, module in model.named_modules() if name.endswith(".experts")][-1]
    loaded = moesaic.load_experts(tmp_path, next(int(part) for part in name.split(".") if part.isdigit()))

    x, ids, weights = torch.randn(4, models.HIDDEN), torch.arange(4)[:, None].repeat(1, 2), torch.full((4, 2), 0.5)
    expected = module(x.repeat(models.EXPERTS, 1))[:20:5] if kind == "llama4" else module(x, ids, weights)
    activation = {"gpt_oss": "swiglu_oai", "nemotron_h": "relu2"}.get(kind, "swiglu")
    actual = moesaic.experts(x, weights=weights, ids=ids, activation=activation, **loaded._asdict())
    torch.testing.assert_close(actual, expected.view_as(actual), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_fp8_quantised_by_transformers(tmp_path, scale_format):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers import AutoHfQuantizer

    config = transformers.FineGrainedFP8Config(scale_fmt=scale_format)
    quantizer = AutoHfQuantizer.from_config(config)

    def make(w):
        fields = {name[2:]: t for name, t in Fp8Quantize(quantizer).convert({"p.weight": w}).items()}
        return fields, Fp8Dequantize(quantizer)._dequantize_one(*fields.values(), torch.float32)

    tensors, matrices = separate(make)
    assert_loads(write(tmp_path, tensors, quantization_config=config.to_dict()), matrices)


def test_mxfp4_of_gpt_oss_decodes_as_in_transformers(tmp_path):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    tensors, matrices = {}, []
    for name, (rows, columns) in {"gate_up_proj": (2 * I, H), "down_proj": (H, I)}.items():
        blocks = torch.randint(256, (E, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(110, 140, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{MODULE}.{name}_{field}": t for field, t in {"blocks": blocks, "scales": scales}.items()}
        tensors[f"{MODULE}.{name}_bias"] = torch.randn(E, rows)
        matrices.append(mxfp4.convert_moe_packed_tensors(blocks, scales).mT)
    loaded = assert_loads(write(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"}), matrices)
    assert loaded.interleaved
    assert torch.equal(loaded.b1, tensors[f"{MODULE}.gate_up_proj_bias"])


INT = {"type": "int", "strategy": "group", "group_size": 32}
COMPRESSED = {
    "fp8 per tensor": ("float-quantized", "FP8"),
    "fp8 per channel": ("float-quantized", "FP8_DYNAMIC"),
    "fp8 blocks": ("float-quantized", "FP8_BLOCK"),
    "mxfp8": ("mxfp8-quantized", "MXFP8A16"),
    "mxfp4": ("mxfp4-pack-quantized", "MXFP4A16"),
    "nvfp4": ("nvfp4-pack-quantized", "NVFP4A16"),
    "int8": ("int-quantized", "W8A8"),
    "int8 with zeros": ("int-quantized", {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": False}),
    "int8 packed": ("pack-quantized", "W8A16"),
    "int8 packed with zeros": ("pack-quantized", {**INT, "num_bits": 8, "symmetric": False}),
    "int4": ("pack-quantized", {**INT, "num_bits": 4}),
    "int4 per channel": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "channel"}),
    "int4 with zeros": ("pack-quantized", "W4A16_ASYM"),
}


@pytest.mark.parametrize("case", COMPRESSED)
def test_quantised_by_compressed_tensors(tmp_path, case):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layout, preset = COMPRESSED[case]
    if isinstance(preset, str):
        scheme = library.preset_name_to_scheme(preset, ["Linear"])
    else:
        scheme = library.QuantizationScheme(targets=[r"re:.*experts\..*"], weights=library.QuantizationArgs(**preset))
    compressor, args = BaseCompressor.get_value_from_registry(layout), scheme.weights

    def make(w):
        rows, columns = args.block_structure or (
            len(w) if args.strategy == "tensor" else 1,
            args.group_size or w.shape[1],
        )
        blocks = w.view(len(w) // rows, rows, -1, columns)
        state = {"weight": w}
        if layout.startswith("nvfp4"):
            state["weight_global_scale"] = generate_gparam(w.min(), w.max())
        extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zeros = calculate_qparams(*extremes, args, global_scale=state.get("weight_global_scale"))
        if args.strategy == "tensor":
            scales, zeros = scales.view(1), zeros.view(1)
        fields = compressor.compress(state | {"weight_scale": scales, "weight_zero_point": zeros}, scheme)
        return fields, compressor.decompress(fields, scheme)["weight"]

    tensors, matrices = separate(make)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, format=layout).model_dump(mode="json")
    assert_loads(write(tmp_path, tensors, quantization_config=config), matrices, rtol=2**-7)  # it decodes to bf16


@pytest.mark.parametrize(
    "name, config, fields",
    [
        ("fp8_block", {"quant_method": "fp8", "weight_block_size": [128, 128]}, {"weight_scale_inv": "scales"}),
        ("mxfp4", {"quant_method": "fp8", "weight_block_size": [128, 128]}, {"scale": "scales"}),
        ("fp8", {"quant_method": "fbgemm_fp8"}, {"weight_scale": "scales"}),
        ("fp8_tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}, {"weight_scale": "scales"}),
        (
            "nvfp4",
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            {"weight_scale": "scales", "weight_scale_2": "global_scales"},
        ),
    ],
)
def test_ragged_gate_and_up_do_not_shift(tmp_path, name, config, fields):
    def make(w):
        q = moesaic.quantize(w[None], name)
        tensors = {field: getattr(q, ours)[0] for field, ours in fields.items()}
        tensors = {field: t.view(()) if t.numel() == 1 else t for field, t in tensors.items()}
        return {"weight": q.data[0], "input_scale": torch.tensor(1.0), **tensors}, q.dequantize()[0]

    tensors, matrices = separate(make, {"w1": (192, H), "w3": (192, H), "w2": (H, 192)})
    assert_loads(write(tmp_path, tensors, quantization_config=config), matrices)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptq_and_awq(tmp_path, method):
    def make(w):
        rows, columns = w.shape
        shapes = (columns // 8, rows) if method == "gptq" else (columns, rows // 8), (columns // 64, rows // 8)
        qweight, qzeros = (torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) for shape in shapes)
        fields = {"qweight": qweight, "scales": torch.rand(columns // 64, rows).half(), "qzeros": qzeros}
        q = getattr(moesaic.QuantizedWeight, f"from_{method}")(*(t[None] for t in fields.values()), group_size=64)
        return fields | ({"g_idx": torch.arange(columns).int() // 64} if method == "gptq" else {}), q.dequantize()[0]

    tensors, matrices = separate(make)
    assert_loads(write(tmp_path, tensors, quantization_config={"quant_method": method, "group_size": 64}), matrices)


def test_some_experts_of_a_single_file(tmp_path):
    tensors, (w1, w2) = separate(plain)
    save_file(tensors, tmp_path / "layer.safetensors")
    loaded = moesaic.load_experts(tmp_path / "layer.safetensors", MODULE, experts=range(1, 3))
    assert torch.equal(loaded.w1.float(), w1[1:3]) and torch.equal(loaded.w2.float(), w2[1:3])


def test_a_repository_is_asked_only_for_the_shards_of_the_layer(tmp_path, monkeypatch):
    tensors, (w1, _) = separate(plain)
    save_file(tensors, tmp_path / "b.safetensors")
    files = dict.fromkeys(tensors, "b.safetensors") | {"lm_head.weight": "a.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text("{}")
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        if not (tmp_path / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert torch.equal(moesaic.load_experts("owner/model", 1, revision="v2").w1.float(), w1)
    assert [call for call in asked if call[1].endswith("safetensors")] == [("owner/model", "b.safetensors", "v2")]


def fp8(w):
    q = moesaic.quantize(w[None], "fp8_block")
    return {"weight": q.data[0], "weight_scale_inv": q.scales[0]}, w


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BROKEN = {
    "no tensor .*2.up_proj.weight_scale_inv": (lambda t: t.pop(f"{MODULE}.2.up_proj.weight_scale_inv"), FP8),
    r"no tensor .*\.3\.gate_proj": (lambda t: [t.pop(name) for name in list(t) if ".3." in name], FP8),
    "no down projection": (lambda t: [t.pop(name) for name in list(t) if "down" in name], FP8),
    "gate_proj.weight_scale_inv is missing": (lambda t: [t.pop(name) for name in list(t) if "scale" in name], FP8),
    r"1.down_proj.weight is .* \[3, 3\]": (lambda t: t.update({f"{MODULE}.1.down_proj.weight": torch.ones(3, 3)}), FP8),
    "tensor rotation is not known": (
        lambda t: t.update({f"{MODULE}.{e}.down_proj.rotation": torch.ones(1) for e in range(E)}),
        FP8,
    ),
    "quant_method is 'hqq'": (lambda t: None, {"quant_method": "hqq"}),
    "no quantization_config": (lambda t: None, None),
    "gate_proj: .*scales has shape": (lambda t: None, {**FP8, "weight_block_size": [64, 64]}),
    "format 'marlin-24'": (
        lambda t: None,
        {"quant_method": "compressed-tensors", "format": "marlin-24", "config_groups": {"g": {"weights": {"a": 1}}}},
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_checkpoints(tmp_path, message):
    damage, config = BROKEN[message]
    tensors, _ = separate(fp8)
    damage(tensors)
    with pytest.raises(ValueError, match=message):
        moesaic.load_experts(write(tmp_path, tensors, quantization_config=config), 1)


def test_broken_files_and_arguments(tmp_path):
    file = write(tmp_path, separate(plain)[0]) / "model.safetensors"
    with pytest.raises(ValueError, match=f"no experts in layer 0. Its experts run from {MODULE}"):
        moesaic.load_experts(tmp_path, 0)
    with pytest.raises(ValueError, match=r"experts is range\(2, 5\)"):
        moesaic.load_experts(tmp_path, 1, experts=range(2, 5))
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        moesaic.load_experts(tmp_path / "nowhere", 1)

    names = list(load_file(file))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors, which may be truncated"):
        moesaic.load_experts(tmp_path, 1)
    for shard, error in [("gone.safetensors", FileNotFoundError), ("../gone.safetensors", ValueError)]:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, shard)}))
        with pytest.raises(error, match=shard):
            moesaic.load_experts(tmp_path, 1)
    for text in ("{", "[]"):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(ValueError, match=r"cannot read .*config\.json"):
            moesaic.load_experts(tmp_path, 1)
