"""A checkpoint with a public Qwen3 model's shapes and seeded random weights.

    python -m benchmarks.make_model 8b DIR

Its text means nothing, but its sizes and timings are real. From 100 on, token N is the word `tN`.
`vision` is a few layers of Qwen3-VL, for tests, and a CPU can run `vision-small`.
"""

import argparse
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

SIZES: dict[str, dict[str, Any]] = {
    "0.6b": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36},
    "moe": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4},
    "vision": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4}
    | {"num_attention_heads": 16, "initializer_range": 0.05},
    "vision-small": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    | {"num_attention_heads": 8, "initializer_range": 0.1, "tie_word_embeddings": True},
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
END = "<|im_end|>"
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def network(size: str) -> Any:
    text = COMMON | SIZES[size]
    if "vision" not in size:
        config = transformers.AutoConfig.for_model(
            "qwen3_moe" if size == "moe" else "qwen3", **text
        )
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6}
    text["rope_parameters"] |= {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    encoder = {"depth": 3, "deepstack_visual_indexes": [0, 1]}
    encoder["hidden_size"] = encoder["out_hidden_size"] = text["hidden_size"]
    encoder["num_heads"] = text["hidden_size"] // 64
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=encoder)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


def save_tokenizer(size: str, folder: str) -> None:
    special = {1: END} | (MEDIA_TOKENS if "vision" in size else {})
    named = special | dict(enumerate(MARKERS, 2))
    vocabulary = {named.get(n, f"t{n}"): n for n in range(COMMON["vocab_size"])}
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
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        network(args.size).save_pretrained(args.folder, max_shard_size="4GB")
    save_tokenizer(args.size, args.folder)
