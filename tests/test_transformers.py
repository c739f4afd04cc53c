"""`moesaic.patch` and `experts_implementation="moesaic"`, against the models' own eager code."""

import copy
import json
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import models
import moesaic
import moesaic.transformers
from models import transformers
from moesaic import cli, operators
from test_docs import blocks

pytestmark = pytest.mark.best_backend
# Hook, transposed with biases, whole block, identity experts, flat parameters.
KINDS = ["qwen3_moe", "gpt_oss", "llama4", "longcat_flash", "dbrx"]
# Any other model type must be right, but need not be fused.
FUSED = [
    *("afmoe", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v4", "ernie4_5_moe", "glm5_next", "gpt_oss"),
    *("granitemoe", "hunyuan_v1_moe", "hy_v3", "laguna", "lfm2_moe", "minimax_m2", "minimax_m3_vl", "mistral4"),
    *("mixtral", "nemotron_h", "openai_privacy_filter", "phimoe", "qwen3_5_moe", "qwen3_moe", "step3p7"),
]


def tokens(device="cpu"):
    return torch.randint(2, models.VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(1)).to(device)


def outputs(model):
    with torch.no_grad():
        return model(input_ids=tokens(model.device), use_cache=False)[0]


def outputs_and_gradients(model):
    model.zero_grad()
    result = model(input_ids=tokens(model.device), use_cache=False)[0]
    (result * torch.linspace(-1, 1, result.numel(), device=result.device).view_as(result).sin()).sum().backward()
    return {"outputs": result.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    noise = 1e-6 * max(tensor.norm() for tensor in expected.values())  # for gradients that cancel to nothing
    wrong = [name for name, t in expected.items() if not (actual[name] - t).norm() <= 1e-3 * t.norm() + noise]
    assert not wrong


@pytest.fixture
def calls(monkeypatch):
    """The names of the operators called, so that a test cannot pass by running the model's own code."""
    names = []
    for name in ("experts", "route", "grouped_gemm"):

        def counted(*args, name=name, operator=getattr(operators, name), **kwargs):  # noqa: B008
            names.append(name)
            return operator(*args, **kwargs)

        monkeypatch.setattr(operators, name, counted)
    return names


@pytest.mark.parametrize("kind", sorted({*models.USE_THE_HOOK, *models.BYPASS_THE_HOOK}))
def test_every_model_type(device, kind, calls):
    model = models.build(kind).to(device)
    expected = outputs_and_gradients(model)
    assert not calls
    moesaic.patch(model)
    assert_all_close(outputs_and_gradients(model), expected)
    assert {"experts", "grouped_gemm"} & set(calls)
    if kind in FUSED:
        assert set(calls) == {"route", "experts"}


@pytest.mark.parametrize("kind", [*KINDS, "deepseek_v3", "granitemoe"])
def test_bf16_blocks_are_as_accurate_as_the_models_own(device, kind):
    model = models.build(kind).to(device, torch.bfloat16)
    block = next(module for module in model.modules() if hasattr(module, "experts"))
    x = torch.randn(1, 64, models.HIDDEN, device=device, dtype=torch.bfloat16)

    def run(module, x):
        y = module(x)
        return (y[0] if isinstance(y, tuple) else y).flatten(0, -2).float()

    with torch.no_grad():
        exact, plain = run(copy.deepcopy(block).float(), x.float()), run(block, x)
        moesaic.patch(model)
        ours = run(block, x)
    # The median leaves out the tokens whose logits tie in bf16.
    assert (ours - exact).norm(dim=1).median() <= 1.2 * (plain - exact).norm(dim=1).median()


@pytest.mark.parametrize("kind", KINDS)
def test_patch_changes_no_state_and_can_be_undone(kind, calls, tmp_path):
    model = models.build(kind)

    def state():
        return repr(model), model.config.to_dict(), {name: t.data_ptr() for name, t in model.state_dict().items()}

    before, classes, expected = state(), [type(module) for module in model.modules()], outputs(model)
    random_state = torch.get_rng_state()
    moesaic.patch(model)
    with moesaic.patch(model) as report:
        assert state() == before and torch.equal(torch.get_rng_state(), random_state)
        assert any(name.endswith("experts") for name in report.changed) and ".*." in str(report)
        for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            calls.clear()
            assert_close(outputs(duplicate), expected)
            assert calls
        model.save_pretrained(tmp_path)
    calls.clear()
    assert torch.equal(outputs(model), expected) and [type(module) for module in model.modules()] == classes
    assert_close(outputs(type(model).from_pretrained(tmp_path, experts_implementation="eager")), expected)
    assert not calls


@pytest.mark.parametrize("kind", KINDS)
def test_selecting_by_name(kind, calls, tmp_path):
    original = models.build(kind)
    original.save_pretrained(tmp_path)
    model = type(original).from_pretrained(tmp_path, experts_implementation="moesaic")
    assert_close(outputs(model), outputs(original))
    assert calls
    moesaic.patch(model).undo()
    model.set_experts_implementation("eager")
    calls.clear()
    if kind in models.USE_THE_HOOK:  # transformers lets no other model change its implementation
        assert torch.equal(outputs(model), outputs(original)) and not calls


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_router_logits_and_their_loss(kind):
    model = models.build(kind)
    expected = model(tokens(), labels=tokens(), output_router_logits=True)
    moesaic.patch(model)
    actual = model(tokens(), labels=tokens(), output_router_logits=True)
    assert len(actual.router_logits) == 2 and torch.equal(actual.router_logits[0], expected.router_logits[0])
    assert_close(actual.aux_loss, expected.aux_loss)


def blocks_of(model):
    return [layer.mlp for layer in model.model.layers]


def swiglu_with_a_far_clamp(rows):
    gate, up = rows.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up.clamp(max=3000)


UNUSUAL_ACTIVATIONS = {
    "tanh": lambda experts: setattr(experts, "act_fn", nn.Tanh()),
    "learned": lambda experts: setattr(experts, "act_fn", nn.Sequential(nn.SiLU(), nn.PReLU(init=1.0))),
    "hooked": lambda experts: experts.act_fn.register_forward_hook(lambda module, args, out: out),
    "far clamp": lambda experts: setattr(experts, "_apply_gate", swiglu_with_a_far_clamp),
}


@pytest.mark.parametrize("change", UNUSUAL_ACTIVATIONS)
def test_an_unknown_activation_runs_the_models_own_code(change, calls):
    model = models.build("qwen3_moe")
    moesaic.patch(model)
    outputs(model)
    for block in blocks_of(model):
        UNUSUAL_ACTIVATIONS[change](block.experts)
    actual = outputs_and_gradients(model)
    assert "grouped_gemm" in calls and "own activation" in str(moesaic.patch(model))
    moesaic.unpatch(model)
    model.set_experts_implementation("batched_mm")  # eager does not call _apply_gate
    assert_all_close(actual, outputs_and_gradients(model))


def test_settings_changed_after_the_patch_are_honoured():
    model = models.build("gpt_oss")
    moesaic.patch(model)
    outputs(model)
    for block in blocks_of(model):
        block.experts.limit, block.router.top_k = 0.5, 3
    actual = outputs(model)
    moesaic.unpatch(model)
    assert_close(actual, outputs(model))


def squared_weights(router, logits, weights, ids):
    return logits, weights**2, ids


def capped_logits(router, logits, weights, ids):
    return logits.clamp(max=60), weights, ids


def counted_load(router, logits, weights, ids):
    router.calls = getattr(router, "calls", 0) + 1
    return logits, weights, ids


@pytest.mark.parametrize("variation", [squared_weights, capped_logits, counted_load])
def test_an_unknown_router_is_left_and_reported(variation, calls):
    model = models.build("qwen3_moe")

    class Router(type(model.model.layers[0].mlp.gate)):
        def forward(self, hidden_states):
            return variation(self, *super().forward(hidden_states))

    for block in blocks_of(model):
        block.gate.__class__ = Router
    expected = outputs(model)
    assert "not recognised" in moesaic.patch(model).left["model.layers.0.mlp.gate"]
    assert_close(outputs(model), expected)
    assert set(calls) == {"experts"}


def test_a_router_that_samples_in_training_does_so_still(calls):
    model = models.build("phimoe", router_jitter_noise=0.3).train()
    torch.manual_seed(2)
    expected = outputs(model)
    moesaic.patch(model)
    torch.manual_seed(2)
    assert_close(outputs(model), expected)
    assert "route" not in calls


def test_unknown_experts_are_left_and_reported():
    report = moesaic.patch(nn.ModuleDict({"experts": nn.Bilinear(2, 2, 2)}))
    assert not report.changed and "Bilinear" in report.left["experts"]
    assert "no mixture-of-experts layers" in str(moesaic.patch(nn.Linear(2, 2)))


def test_experts_with_a_flag_from_a_later_transformers(calls):
    model = models.build("qwen3_moe")
    for block in blocks_of(model):
        block.experts.has_a_novelty = True
    assert "has_a_novelty" in moesaic.patch(model).left["model.layers.0.mlp.experts"]
    outputs(model)
    assert not calls
    with pytest.raises(NotImplementedError, match="has_a_novelty"):
        moesaic.transformers.install(model, config=model.config)


def test_autocast_and_float32_tokens(device):
    model = models.build("qwen3_moe").to(device)
    block = model.model.layers[0].mlp
    x = torch.randn(1, 9, models.HIDDEN, device=device)
    with torch.no_grad():
        _, weights, ids = block.gate(x)
        expected = block.experts(x[0], ids, weights)
        moesaic.patch(model)
        with torch.autocast(device.type, torch.bfloat16):
            assert_close(block.experts(x[0], ids, weights), expected, 0.02)
            assert outputs(model).isfinite().all()
        assert_close(block.experts.bfloat16()(x[0], ids, weights), expected, 0.02)


@pytest.mark.compile
@pytest.mark.parametrize("kind, by_name", [("qwen3_moe", True), ("gpt_oss", False)])
def test_generate_with_a_static_cache_and_torch_compile(device, kind, by_name):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "disable_compile": True}
    expected = models.build(kind).to(device).generate(tokens(device), **options)
    model = models.build(kind, experts_implementation="moesaic" if by_name else "eager").to(device)
    if not by_name:
        moesaic.patch(model)
    targets = set()

    def record(graph, inputs):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=record)
    assert torch.equal(model.generate(tokens(device), cache_implementation="static", **options), expected)
    assert {target for target in targets if "moesaic" in target} == {"moesaic.route.default", "moesaic.experts.default"}


def test_trainer(tmp_path):
    pytest.importorskip("accelerate")
    states = []
    for patched in (False, True):
        model = models.build("mixtral", output_router_logits=True)
        if patched:
            moesaic.patch(model)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, optim="sgd", learning_rate=0.5, gradient_checkpointing=True, use_cpu=True
        )
        rows = [{"input_ids": row, "labels": row} for row in tokens()]
        before = copy.deepcopy(model.state_dict())
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        states.append({name: tensor - before[name] for name, tensor in model.state_dict().items()})
    assert_all_close(*states)


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4"])
@pytest.mark.parametrize("patch_first", [True, False])
def test_lora_on_expert_weights(kind, patch_first, calls):
    peft = pytest.importorskip("peft")
    results = []
    for patched in (False, True):
        model = models.build(kind)
        if patched and patch_first:
            moesaic.patch(model)
        targets = ["experts.gate_up_proj", "experts.down_proj"] + ["mlp.gate.weight"] * (kind != "llama4")
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        if patched and not patch_first:
            moesaic.patch(model)
        results.append(outputs_and_gradients(model))
    assert "experts" in calls and "grouped_gemm" not in calls and len(results[0]) > 8
    assert_all_close(*results)


@pytest.mark.parametrize("kind", ["deepseek_v3", "llama4"])
def test_device_map_with_offloading(kind, tmp_path, calls):
    pytest.importorskip("accelerate")
    original = models.build(kind)
    original.save_pretrained(tmp_path, save_original_format=False)
    places = dict.fromkeys(("lm_head", *(f"model.{name}" for name, _ in original.model.named_children())), "cpu")
    del places["model.layers"]
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    model = type(original).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    moesaic.patch(model)
    assert_close(outputs(model), outputs(original))
    assert calls.count("experts") == 2
    moesaic.unpatch(model)
    outputs(model)
    assert calls.count("experts") == 2


def compare_on_one_rank(folder):
    """Run by the test below, once on each rank."""
    from transformers.distributed import DistributedConfig

    auto, parallel = transformers.AutoModelForCausalLM, DistributedConfig(tp_size=2, enable_expert_parallel=True)
    whole = outputs_and_gradients(auto.from_pretrained(folder, experts_implementation="eager"))
    for implementation in ("moesaic", "eager"):
        model = auto.from_pretrained(folder, distributed_config=parallel, experts_implementation=implementation)
        if implementation == "eager":
            assert "model.layers.0.mlp.experts" in moesaic.patch(model).changed
        assert model.model.layers[0].mlp.experts.num_experts == models.EXPERTS // 2
        split = outputs_and_gradients(model)
        assert_all_close(
            {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in split.items()}, whole
        )


def test_expert_parallelism_of_transformers(tmp_path):
    models.build("gpt_oss").save_pretrained(tmp_path)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", __file__, tmp_path]
    subprocess.run(command, check=True, timeout=300, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})


def save_quantized(model, folder, quantize, config):
    """`quantize` turns a tensor into those that stand for it in the checkpoint."""
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= quantize(name, tensor)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))


def assert_runs_quantized(model_class, folder, device, expanded, tolerance):
    model = model_class.from_pretrained(folder, experts_implementation="moesaic", device_map=device)
    stored = load_file(folder / "model.safetensors")
    assert sum(t.nbytes for t in model.state_dict().values()) == sum(t.nbytes for t in stored.values())
    assert_close(outputs(model).cpu(), outputs(expanded), tolerance)
    model.save_pretrained(folder / "again")
    again = load_file(folder / "again/model.safetensors")
    assert again.keys() == stored.keys()
    assert not [name for name, t in stored.items() if not torch.equal(again[name].float().view_as(t), t.float())]
    return model


@pytest.mark.parametrize("intermediate", [128, 192, 96])
def test_an_fp8_checkpoint_is_not_expanded(device, intermediate, tmp_path):
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 256, "moe_intermediate_size": intermediate, "num_hidden_layers": 1}
    original = models.build("qwen3_moe", **sizes, num_experts_per_tok=models.EXPERTS, initializer_range=0.03)
    values = {}

    def quantize(name, w):
        values[name] = w
        if "_proj" not in name:
            return {name: w}
        q = moesaic.quantize(w[None], "fp8_block")
        values[name] = q.dequantize()[0]
        return {name: q.data[0], f"{name}_scale_inv": q.scales[0]}

    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    save_quantized(original, tmp_path, quantize, config)
    expanded = type(original).from_pretrained(None, config=original.config, state_dict=values)
    model = assert_runs_quantized(type(original), tmp_path, device, expanded, 1e-4 if device.type == "cpu" else 0.1)
    if intermediate == 192:
        with torch.no_grad():
            compiled = torch.compile(model.model.layers[0].mlp, fullgraph=True, backend="aot_eager")
            x = torch.randn(1, 3, 256, device=device)
            assert torch.equal(compiled(x), model.model.layers[0].mlp(x))


def to_mxfp4(name, w):
    if not name.endswith("_proj"):
        return {name: w}
    q = moesaic.quantize(w.mT, "mxfp4")
    return {f"{name}_blocks": q.data.unflatten(2, (-1, 16)), f"{name}_scales": q.scales.view(torch.uint8)}


def test_an_mxfp4_checkpoint_is_not_expanded(device, tmp_path):
    pytest.importorskip("accelerate")
    original = models.build("gpt_oss")
    save_quantized(original, tmp_path, to_mxfp4, {"quant_method": "mxfp4"})
    dequantize = transformers.Mxfp4Config(dequantize=True)
    expanded = type(original).from_pretrained(tmp_path, quantization_config=dequantize).float()
    model = assert_runs_quantized(type(original), tmp_path, device, expanded, 1e-4)
    name = "model.embed_tokens.weight"
    assert_close(outputs_and_gradients(model)[name].cpu(), outputs_and_gradients(expanded)[name], 1e-3)


def test_the_whole_model_benchmark(tmp_path, capsys, monkeypatch):
    models.small_config("gpt_oss").save_pretrained(tmp_path)
    arguments = ["bench-model", str(tmp_path), "--tokens", "8", "--seconds", "0", "--device", "cpu"]
    assert cli.main(arguments) == 0
    assert len(re.findall(r"\d\.\d\dx", capsys.readouterr().out)) == 10  # two speed-ups for each case and the mean

    monkeypatch.setattr(operators, "experts", lambda x, *args, **kwargs: x)
    assert cli.main([*arguments, "--cases", "prefill"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_the_id_of_another_ranks_expert_is_skipped(device):
    experts = models.build("gpt_oss").model.layers[0].mlp.experts.to(device)
    x, ids = torch.randn(2, models.HIDDEN, device=device), torch.tensor([[1, 8], [8, 8]], device=device)
    weights = (ids < models.EXPERTS).float()
    expected = experts(x, ids.clamp(max=7), weights)
    moesaic.patch(experts)
    actual = experts(x, ids, weights)
    assert_close(actual, expected)
    assert not actual[1].any() and ids.tolist() == [[1, 8], [8, 8]]


def test_other_implementations_load_quantised_checkpoints_as_before(tmp_path):
    pytest.importorskip("accelerate")
    original = models.build("gpt_oss")
    save_quantized(original, tmp_path, to_mxfp4, {"quant_method": "mxfp4"})
    model = type(original).from_pretrained(tmp_path, device_map="cpu")
    assert type(model.model.layers[0].mlp.experts).__name__ in ("GptOssExperts", "Mxfp4GptOssExperts")


@pytest.mark.parametrize("page", ["README.md", "docs/transformers.md"])
def test_the_examples_of_the_manual(page, tmp_path, calls):
    """On a small model, in place of the one that they name."""
    models.build("qwen3_moe").save_pretrained(tmp_path)
    for block in blocks(page, "py"):
        names = {"moesaic": moesaic, "AutoModelForCausalLM": transformers.AutoModelForCausalLM}
        exec(re.sub(r'"\w+/[\w-]+"', repr(str(tmp_path)), block), names)
        calls.clear()
        outputs(names["model"])
        assert "experts" in calls


def test_moesaic_does_not_import_transformers():
    subprocess.run([sys.executable, "-c", "import sys, moesaic; assert 'transformers' not in sys.modules"], check=True)


if __name__ == "__main__":
    compare_on_one_rank(sys.argv[1])
