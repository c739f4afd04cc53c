"""Reads a layer's description from a Hugging Face config.json."""

import json
from pathlib import Path
from typing import Any

from moesaic.bench.models import Model, catalogue

# Where multimodal models keep their language model, and DBRX its experts. Inner keys win.
SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config", "ffn_config")

# Each family's names for a field of Model, the most specific first.
KEYS = {
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size", "d_model"),
    "intermediate": ("expert_ffn_hidden_size", "moe_intermediate_size", "intermediate_size", "ffn_hidden_size"),
    "experts": ("n_routed_experts", "moe_num_experts", "num_experts", "num_local_experts"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", "moe_k"),
    "score": ("scoring_func", "score_function", "score_func", "expert_selection_fn", "moe_router_activation_func"),
    "renormalize": ("norm_topk_prob", "moe_renormalize", "route_norm"),
    "groups": ("n_group", "num_expert_group"),
    "top_groups": ("topk_group",),
    "identity_experts": ("zero_expert_num",),
    "scale": (
        "routed_scaling_factor",
        "router_scaling_factor",
        "moe_routed_scaling_factor",
        "moe_router_scaling_factor",
        "route_scale",
    ),
}
SIZES = ("hidden", "intermediate", "experts", "top_k")

# What a family's code fixes, so that its configs need not say it.
FAMILY_FIELDS = ("score", "renormalize", "selection_bias", "weight_on_input", "activation", "biases", "layout")


def read_config(path: Path) -> Model:
    """`path` is a config.json or the folder that holds one."""
    file = path / "config.json" if path.is_dir() else path
    name = file.absolute().parent.name if file.name == "config.json" else file.stem
    try:
        return _describe(name, json.loads(file.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error


def _describe(name: str, config: object) -> Model:
    if not isinstance(config, dict):
        raise ValueError("expected a JSON object, as in a model's config.json")
    families = [config.get("model_type")]
    for section in SECTIONS:
        if isinstance(inner := config.get(section), dict):
            families.append(inner.get("model_type"))
            config = config | inner

    found = {field: value for field, keys in KEYS.items() if (value := _first(config, keys)) is not None}
    if found.get("experts", 0) in (0, 1) or False in (config.get("enable_moe_block"), config.get("is_moe")):
        raise ValueError(f"this is a dense model, with no routed experts (looked for {', '.join(KEYS['experts'])})")
    for field in SIZES:
        if field not in found:
            raise ValueError(f"found no {field} size (looked for {', '.join(KEYS[field])})")

    fields = _family_defaults([str(family).removesuffix("_text") for family in families]) | found
    if fields.get("score") == "sqrtsoftplus":
        fields["score"] = "sqrt_softplus"
    if config.get("topk_method") == "noaux_tc":
        fields["selection_bias"] = True
    if config.get("topk_method") == "greedy" or "top_groups" not in fields:
        fields["groups"] = fields["top_groups"] = 1
    return Model(name, **fields)


def _first(config: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """The first of these keys that has a value. Of a list, one value per layer or modality, the first counts."""
    value = next((config[key] for key in keys if config.get(key) is not None), None)
    return value[0] if isinstance(value, list) and value else value


def _family_defaults(families: list[str]) -> dict[str, Any]:
    for model in catalogue().values():
        if model.family and model.family in families:
            return {field: getattr(model, field) for field in ("family", *FAMILY_FIELDS)}
    return {}
