"""The `moesaic` command, on layers small enough to take no time. No test looks at a speed."""

import csv
import dataclasses
import io
import json
import subprocess
import sys
import xml.etree.ElementTree

import pytest
import torch

import moesaic
from moesaic import cli
from moesaic.bench import baselines, command, harness, layer, machine, models
from moesaic.bench.config import read_config

TINY = ["--hidden", "64", "--intermediate", "32", "--experts", "16", "--top-k", "2", "--tokens", "1,19"]
QWEN = {
    "model_type": "qwen3_moe",
    "hidden_size": 64,
    "intermediate_size": 999,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}


@pytest.fixture(autouse=True)
def known_ceilings(monkeypatch):
    """1 GB/s and 1 GFLOP/s, in place of a second of measuring."""
    monkeypatch.setattr(machine.Machine, "read_rate", 1e3)
    monkeypatch.setattr(machine.Machine, "copy_rate", 1e3)
    monkeypatch.setattr(machine.Machine, "flop_rate", lambda self, dtype: 1e3)


@pytest.fixture
def bench(capsys):
    def run(*arguments, status=0):
        assert cli.main(["bench", *map(str, arguments), "--csv", "-"]) == status
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(["bench", *map(str, arguments)])
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run


def config_file(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
    return folder / "config.json"


def test_info_names_the_back_end_that_will_run(capsys):
    assert cli.main(["info"]) == 0
    best = next(backend.name for backend in moesaic.backends() if backend.device == "cpu" and backend.runs_here)
    assert [best, "cpu", "will", "run"] in [line.split()[:4] for line in capsys.readouterr().out.splitlines()]


def test_a_real_run_prints_a_table_and_its_own_ceilings():
    done = subprocess.run([sys.executable, "-m", "moesaic", "bench", *TINY], capture_output=True, text=True, check=True)
    for expected in ("H64 I32 E16 k2", "PyTorch", "floor", "geometric mean", "GB/s", "TFLOP/s"):
        assert expected in done.stdout


@pytest.mark.best_backend
@pytest.mark.parametrize("operator", command.BENCHMARKS)
def test_every_operator_is_checked_and_timed(bench, device, operator):
    rows = bench(*TINY, "--op", operator, "--routing", "even,skewed", "--device", device.type)
    assert {(row["operator"], row["tokens"]) for row in rows} == {(operator, "1"), (operator, "19")}
    assert all(float(row[column]) > 0 for row in rows for column in ("us", "floor_us", "torch_us"))


@pytest.mark.best_backend
@pytest.mark.parametrize(
    "options",
    [
        "--format fp8_block,fp8,mxfp4,nvfp4,int4,int8 --op layer,grouped_gemm",
        "--layout interleaved-transposed --biases --activation swiglu_oai",
        "--router --routing skewed --op layer,training",
        "--dtype fp32 --interface eager",
        "--dtype fp16 --hidden 33 --intermediate 7 --op layer,grouped_gemm",
        "--tiles --no-peers",
    ],
)
def test_options(bench, device, options):
    assert all(row["us"] for row in bench(*TINY, *options.split(), "--device", device.type))


def test_the_floor_follows_its_formula(bench):
    [row] = bench(*TINY, "--tokens", 1, "--device", "cpu")
    assert float(row["floor_us"]) == pytest.approx((2 * 3 * 64 * 32 * 2 + 4 * 64) / 1e3, rel=1e-5)
    [row] = bench(*TINY, "--tokens", 100, "--device", "cpu")
    assert float(row["floor_us"]) == pytest.approx(6 * 100 * 2 * 64 * 32 / 1e3, rel=1e-5)


@pytest.mark.parametrize("damage", [1.05, torch.nan])
def test_a_wrong_output_is_not_timed(bench, monkeypatch, damage):
    right = moesaic.moe
    monkeypatch.setattr(moesaic, "moe", lambda *arguments, **options: right(*arguments, **options) * damage)
    assert [row["us"] for row in bench(*TINY, status=1)] == ["", ""]


@pytest.mark.parametrize("model", {model.features(): model for model in models.catalogue().values()}.values(), ids=str)
def test_every_way_to_compute_a_model_agrees_with_the_reference(model):
    sizes = {"hidden": 32, "intermediate": 16, "experts": 64, "identity_experts": min(model.identity_experts, 32)}
    settings = harness.Settings(machine.Machine(torch.device("cpu")), torch.float32, [4], [None], ["even"], [], "eager")
    subject = layer.Layer(dataclasses.replace(model, **sizes), settings)
    inputs = (torch.randn(4, 32), subject.w1, subject.w2, *subject.random_gate(4, "even"))
    ways = [subject.ours, *(function for function, _ in subject.pytorch())]
    assert len(ways) == 3
    for way in ways:
        assert harness.relative_error(way(*inputs), subject.exact(*inputs)) < 1e-5


def test_the_two_pytorch_products_agree():
    a, b, ends = torch.randn(9, 8), torch.randn(3, 8, 4), torch.tensor([4, 4, 9], dtype=torch.int32)
    torch.testing.assert_close(baselines.looped_gemm(a, b, ends), baselines.grouped_gemm(a, b, ends))


def test_names():
    assert models.named("deepseek-ai/DeepSeek-V3") == [models.catalogue()["deepseek-v3"]]
    assert [model.features() for model in models.named("standard")] == [""] * 7
    assert "swiglu_oai" in models.named("gpt-oss-20b")[0].features()


@pytest.mark.parametrize(
    "spelling",
    [
        json.dumps(QWEN).encode("utf-8-sig"),
        json.dumps(QWEN).encode("utf-16"),
        json.dumps(QWEN, indent=2).replace("\n", "\r\n").encode(),
        {"model_type": "wrapper", "hidden_size": 7, "vision_config": {"hidden_size": 5}, "text_config": QWEN},
        {"thinker_config": {"text_config": QWEN}},
        QWEN | {"n_group": None, "topk_group": None, "moe_latent_size": None},
    ],
)
def test_a_config_as_people_have_it_reads_like_a_clean_one(tmp_path, spelling):
    expected = models.Model("mine", 64, 32, 8, 2, family="qwen3_moe")
    file = config_file(tmp_path / "mine", spelling)
    assert read_config(file) == read_config(file.parent) == expected


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "mixtral-8x7b"),
        ("qwen2_moe", "qwen1.5-moe-a2.7b"),
        ("qwen3_5_moe", "qwen3.5-35b-a3b"),
        ("deepseek_v3", "deepseek-v3"),
        ("deepseek_v4", "deepseek-v4-flash"),
        ("glm4_moe_lite", "glm-4.7-flash"),
        ("gpt_oss", "gpt-oss-120b"),
        ("llama4", "llama-4-scout-17b-16e"),
        ("ernie4_5_moe", "ernie-4.5-21b-a3b"),
        ("longcat_flash", "longcat-flash"),
        ("kimi_linear", "kimi-linear-48b-a3b"),
        ("hy_v3", "hy3-preview"),
        ("minimax_m3_vl", "minimax-m3"),
        ("phimoe", "phi-3.5-moe"),
        ("jamba", "jamba-v0.1"),
    ],
)
def test_configs_that_transformers_writes(tmp_path, family, name):
    pytest.importorskip("transformers").AutoConfig.for_model(family).save_pretrained(tmp_path / name)
    assert read_config(tmp_path / name) == models.catalogue()[name]


@pytest.mark.parametrize(
    "config",
    [
        {"d_model": 64, "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 8, "moe_top_k": 2}},
        {"hidden_size": 64, "moe_intermediate_size": [32, 32], "num_experts": 8, "moe_topk": [2, 2]},
        QWEN | {"hidden_size": 4096, "moe_latent_size": 64},
        {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "top_k_experts": 2, "top_k": 50},
    ],
)
def test_other_families_keys(tmp_path, config):
    assert read_config(config_file(tmp_path / "m", config)).plain() == models.Model("m", 64, 32, 8, 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama", "hidden_size": 64, "intermediate_size": 32}, "dense model"),
        (QWEN | {"enable_moe_block": False}, "dense model"),
        (QWEN | {"num_experts_per_tok": None}, "no top_k"),
        (QWEN | {"num_experts_per_tok": 9}, "top_k is 9"),
        (QWEN | {"hidden_size": -1}, "hidden is -1"),
        (QWEN | {"hidden_size": "64"}, "hidden is '64'"),
        (QWEN | {"num_experts": 10**30}, "experts is 1000"),
        (QWEN | {"hidden_size": 2**24, "num_experts": 2**24}, "GB"),
        (QWEN | {"n_group": 3, "topk_group": 1}, "3 equal groups"),
        (QWEN | {"scoring_func": "cosine"}, "score is 'cosine'"),
        (QWEN | {"routed_scaling_factor": float("nan")}, "scale is nan"),
        ([], "JSON object"),
        (b'{"hidden_size": ', "not valid JSON"),
        (b"\x80\xfe", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="nested"),
    ],
)
def test_bad_configs(refusal, tmp_path, config, message):
    assert message in refusal(config_file(tmp_path, config))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("qwen3-30", "Did you mean qwen3-30b"),
        ("--tokens 0", "--tokens"),
        ("--tokens 9-3", "--tokens"),
        ("--tokens 16000000", "GB"),
        ("--format fp3", "mxfp4"),
        ("--backend abacus", "abacus"),
        ("--activation wiggle", "wiggle"),
        ("--device cpu --interface graph", "needs a GPU"),
        ("--plot figure.docx", ".svg"),
    ],
)
def test_bad_arguments(refusal, arguments, message):
    assert message in refusal(*arguments.split())


def test_a_folder_name_stays_text(bench, capsys, tmp_path):
    name = "=[bold]$x^$<b>"
    config_file(tmp_path / name, QWEN)
    [row] = bench(tmp_path / name, "--tokens", 2, "--plot", tmp_path / "plot.svg")
    assert row["model"] == "'" + name
    assert xml.etree.ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    cli.main(["bench", str(tmp_path / name), "--tokens", "2"])
    assert name in capsys.readouterr().out
