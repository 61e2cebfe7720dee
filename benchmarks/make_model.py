"""A checkpoint with a public model's shapes and seeded random weights.

    python -m benchmarks.make_model 8b DIR

Its text means nothing, but its sizes and timings are real. From 100 on, token N is the word `tN`.
The families are four layers of other architectures, each with another kind of cache. `vision` is
Qwen3-VL, and a CPU can run `vision-small`.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from benchmarks.results import read_json, write_json

SIZES: dict[str, dict[str, Any]] = {
    "0.6b": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36},
    "moe": {"model_type": "qwen3_moe"}
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4},
    "vision": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4}
    | {"num_attention_heads": 16, "initializer_range": 0.05},
    "vision-small": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    | {"num_attention_heads": 8, "initializer_range": 0.1, "tie_word_embeddings": True},
}
_SMALL = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 16, "vocab_size": 32_768, "initializer_range": 0.05}
_WINDOWS = {"sliding_window": 256, "layer_types": ["sliding_attention", "full_attention"] * 2}
# Each token goes to every expert, so that rounding cannot change the choice.
_EXPERTS = {"moe_intermediate_size": 512, "num_experts_per_tok": 4}
FAMILIES: dict[str, dict[str, Any]] = {
    "dense": {},
    "experts": {"model_type": "qwen3_moe", "num_experts": 4, **_EXPERTS},
    "sliding": {"model_type": "gemma3_text", **_WINDOWS},
    "mixed": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, **_WINDOWS}
    | {"head_dim": 256},
    "sinks": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 4}
    | {"head_dim": 64, "intermediate_size": 1024},
    "recurrent": {"model_type": "qwen3_next", "num_experts": 4, **_EXPERTS},
    "latent": {"model_type": "deepseek_v3", "n_routed_experts": 4, **_EXPERTS}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 512}
    | {"head_dim": 64, "num_key_value_heads": 16},
}
SIZES |= {name: _SMALL | sizes for name, sizes in FAMILIES.items()}
# What engines read from a configuration, and transformers does not write.
ALSO = {
    "recurrent": {"full_attention_interval": 4},
    "sinks": {"swiglu_limit": 7.0},
    "latent": {"num_nextn_predict_layers": 1, "moe_layer_freq": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
COMMON = {"vocab_size": 151_936, "max_position_embeddings": 40_960, "head_dim": 128}
COMMON |= {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
# Qwen3-VL's own ids, which are its configuration's defaults.
MEDIA_TOKENS = {
    151_652: "<|vision_start|>",
    151_653: "<|vision_end|>",
    151_655: "<|image_pad|>",
    151_656: "<|video_pad|>",
}
# What parsers and JSON grammars need, at ids that no prompt uses.
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", *map(chr, range(33, 127))]
FIRST_MARKER = 2
END = "<|im_end|>"
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def network(size: str) -> Any:
    text = COMMON | SIZES[size]
    if "vision" not in size:
        config = transformers.AutoConfig.for_model(**{"model_type": "qwen3"} | text)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6}
    text["rope_parameters"] |= {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    encoder = {"depth": 3, "deepstack_visual_indexes": [0, 1]}
    encoder["hidden_size"] = encoder["out_hidden_size"] = text["hidden_size"]
    encoder["num_heads"] = text["hidden_size"] // 64
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=encoder)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


def add_drafting_layer(file: Path, config: Any) -> None:
    """For multi-token prediction. It follows the last layer, and is like it."""
    tensors, width = load_file(file), config.hidden_size
    last, new = (f"model.layers.{config.num_hidden_layers - back}." for back in (1, 0))
    layer = {new + key[len(last) :]: tensors[key] for key in tensors if key.startswith(last)}
    for name, tensor in (
        ("embed_tokens", tensors["model.embed_tokens.weight"]),
        ("shared_head.head", tensors["lm_head.weight"]),
        ("eh_proj", torch.eye(width, 2 * width)),
        *((norm, torch.ones(width)) for norm in ("enorm", "hnorm", "shared_head.norm")),
    ):
        layer[f"{new}{name}.weight"] = tensor.bfloat16()
    save_file(
        tensors | {key: value.clone() for key, value in layer.items()}, file, {"format": "pt"}
    )


def save_network(size: str, folder: Path) -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = network(size)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a state that fades within a few tokens would hide its damage
            weight.data.fill_(-6)
    # So it never begins a tool call, after which a parser would withhold the rest of the answer.
    # Nor does it close a string: with `ignore_eos`, stock vLLM fails an answer whose JSON is whole.
    for marker in ("<tool_call>", '"'):
        model.get_output_embeddings().weight.data[FIRST_MARKER + MARKERS.index(marker)] = 0
    model.save_pretrained(folder, max_shard_size="4GB")
    config = folder / "config.json"
    write_json(config, read_json(config) | ALSO.get(size, {}))
    if size == "latent":
        add_drafting_layer(folder / "model.safetensors", model.config)


def save_tokenizer(size: str, folder: str) -> None:
    special = {1: END} | (MEDIA_TOKENS if "vision" in size else {})
    named = special | dict(enumerate(MARKERS, FIRST_MARKER))
    vocabulary = {named.get(n, f"t{n}"): n for n in range((COMMON | SIZES[size])["vocab_size"])}
    splitter = Tokenizer(WordLevel(vocabulary, "t0"))
    splitter.pre_tokenizer = WhitespaceSplit()
    splitter.add_special_tokens([*special.values()])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, chat_template=TEMPLATE, eos_token=END
    )
    if "vision" in size:
        pixels = {"patch_size": 16, "size": {"shortest_edge": 1 << 12, "longest_edge": 1 << 18}}
        transformers.Qwen3VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(**pixels),
            video_processor=transformers.Qwen3VLVideoProcessor(**pixels),
            tokenizer=tokenizer,
            chat_template=TEMPLATE,
        ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder")
    args = parser.parse_args()
    torch.manual_seed(0)
    save_network(args.size, Path(args.folder))
    save_tokenizer(args.size, args.folder)
