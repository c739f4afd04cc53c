"""Small transformers models with random weights, built from their config classes."""

import copy
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

HIDDEN, EXPERTS, VOCABULARY = 64, 8, 96
BYPASS_THE_HOOK = ["dbrx", "llama4", "longcat_flash", "step3p7"]  # in transformers 5.17
USE_THE_HOOK = sorted(
    {
        file.parent.name
        for file in Path(transformers.models.__file__).parent.glob("*/modeling_*.py")
        if b"@use_experts_implementation" in file.read_bytes()
    }
)

# Each is used if a config class has a field of that name.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model"], HIDDEN),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    "moe_num_experts": EXPERTS,
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"], 2),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_heads", "n_group"], 2),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers", "pad_token_id", "bos_token_id"], 0),
    **dict.fromkeys(["linear_num_heads", "linear_num_key_heads", "linear_num_value_heads", "index_n_heads"], 2),
    **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], 2),
    **dict.fromkeys(["linear_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_d_state", "ssm_state_size"], 8),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "mamba_head_dim"], 8),
    "mlp_layer_types": ["sparse"] * 2,
    "mlp_only_layers": [],
    "index_num_heads": 1,
    "n_shared_experts": 1,
    "eos_token_id": 1,
    "topk_group": 1,
    "zero_expert_num": 4,
    "enable_moe_block": True,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}
WIDTHS = ("intermediate_size", "ffn_hidden_size", "lora_rank", "intermediate_size_mlp", "hidden_size", "d_ff")
SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": EXPERTS, "moe_top_k": 2},
    },
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 2.0},
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [32, 32],
        "rope_parameters": {"rope_type": "default", "mrope_section": [6, 6, 4]},
    },
    "glm4v_moe": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["full_attention", "conv"]},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
    "step3p7": {"sliding_window": 16, "swiglu_limits": [0.0, 2.0], "share_expert_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def model_class(folder):
    """A language model if there is one, and one of text alone sooner than one that also sees or hears."""
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    classes = [
        cls
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, transformers.PreTrainedModel)
        and cls.__module__ == module.__name__
        and "input_ids" in inspect.signature(cls.forward).parameters
    ]
    return min(
        classes, key=lambda c: (len(c.config_class.sub_configs), "CausalLM" not in c.__name__, "Text" not in c.__name__)
    )


def small_config(folder, **changes):
    config_class = model_class(folder).config_class
    fields = [field.name for field in dataclasses.fields(config_class)]
    sizes = {name: 32 for name in fields if name.endswith(WIDTHS)} | {k: v for k, v in SMALL.items() if k in fields}
    return config_class(**copy.deepcopy(sizes | SPECIAL.get(folder, {}) | changes))


def build(folder, **changes):
    """In float32 and in evaluation mode. No weight or bias of a mixture of experts is left at zero."""
    torch.manual_seed(0)
    model = model_class(folder)(small_config(folder, **{"experts_implementation": "eager"} | changes)).eval()
    for block in (module for module in model.modules() if hasattr(module, "experts")):
        for name, tensor in block.state_dict().items():
            if tensor.is_floating_point() and (name.startswith("experts") or not tensor.any()):
                tensor.normal_(std=0.1 if "bias" in name and "proj" not in name else 0.3)
    return model
