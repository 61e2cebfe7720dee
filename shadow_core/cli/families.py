"""The families that a model belongs to, by its config.json. A plugin's `FAMILIES` judges them."""

from typing import Any

_RECURRENT_KEYS = ("mamba_", "ssm_", "linear_attn", "linear_conv", "conv_kernel", "conv_L_cache")
_RECURRENT_LAYERS = ("linear", "mamba", "conv", "recurrent")
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types")
# What some layers have in place of what the others have.
_SIZES = {
    "global_head_dim": "head_dim",
    "num_global_key_value_heads": "num_key_value_heads",
    "swa_head_dim": "head_dim",
    "swa_num_key_value_heads": "num_key_value_heads",
}


def families_of(config: dict[str, Any]) -> list[str]:
    for name in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(name), dict):
            config = config | config[name]
    has = {key: value for key, value in config.items() if value}
    layers = str([has.get(name) for name in _LAYER_LISTS])
    ratios = has.get("compress_ratios")
    found = {
        "recurrent state": any(key.startswith(_RECURRENT_KEYS) for key in has)
        or any(kind in layers for kind in _RECURRENT_LAYERS)
        or has.get("layer_group_size", 1) != 1
        or "0" in str(has.get("attn_type_list")),
        "cross-attention": "is_encoder_decoder" in has or "cross_attention_layers" in has,
        "compressed attention": any(key.startswith("compress_rat") for key in has),
        "attention compressed in pairs": isinstance(ratios, list) and 2 in ratios,
        "layers of different cache sizes": "head_dim" in str(has.get("per_layer_config"))
        or any(has[key] != has.get(usual) for key, usual in _SIZES.items() if key in has),
        "sparse attention": "index_topk" in has or "sparse_attention_config" in has,
        "sliding windows": "sliding_window" in has and config.get("use_sliding_window", True),
        "latent attention": "kv_lora_rank" in has,
    }
    return [family for family, belongs in found.items() if belongs]
