"""A checkpoint with a public Qwen3 model's shapes and seeded random weights.

    python -m benchmarks.make_model 8b DIR

Its text means nothing, but its sizes and timings are real. Token N is the word `tN`.
"""

import argparse

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

SIZES = {
    "0.6b": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36},
    "moe": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4},
}
COMMON = {"vocab_size": 151_936, "max_position_embeddings": 40_960, "head_dim": 128}
COMMON |= {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "bos_token_id": 0,
    "eos_token_id": 1,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder")
    args = parser.parse_args()

    kind = "qwen3_moe" if args.size == "moe" else "qwen3"
    config = transformers.AutoConfig.for_model(kind, **COMMON | SIZES[args.size])
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(args.folder, max_shard_size="4GB")

    splitter = Tokenizer(WordLevel({f"t{n}": n for n in range(config.vocab_size)}, "t0"))
    splitter.pre_tokenizer = WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, chat_template=template
    ).save_pretrained(args.folder)
