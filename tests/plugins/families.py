"""Tiny models with other kinds of cache than the tiny Llama's, and with its tokeniser.

transformers lays out their weights, so an engine's Python runs this file to write one.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

WINDOW = 64
_COMMON = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "initializer_range": 0.06,
}
_YARN = {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 8192}
_WINDOWED = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "head_dim": 64,
}
CONFIGS = {
    "convolving": {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
    },
    "recurrent": {
        "model_type": "qwen3_next",
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "num_experts": 2,
        "num_experts_per_tok": 2,  # all of them, so that rounding cannot change the choice
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "head_dim": 64,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
    "sliding": {"model_type": "gemma3_text", **_WINDOWED},
    # The full layer's heads are twice as large, so its blocks hold half as many tokens.
    "mixed": {
        "model_type": "gemma4_text",
        **_WINDOWED,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
    },
    "latent": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 3,
        "q_lora_rank": 128,
        "rope_parameters": {**_YARN},  # the only kind that SGLang has for it on a CPU
    },
    "compressed": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "num_attention_heads": 16,
        "num_key_value_heads": 1,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "intermediate_size": 128,  # of its experts
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "o_groups": 2,
        "num_nextn_predict_layers": 0,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 0,
    },
}


def written(family):
    """The folder of this family's model."""
    from tests.harness import program
    from tests.plugins import tiny_model

    tiny_model.write()
    stamp = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    path = tiny_model.PATH.with_name(f"{family}-{stamp}")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "model")
            command = [program("vllm", "python"), "-I", __file__, family, draft]
            subprocess.run([*command, str(tiny_model.VOCABULARY)], check=True)
            for file in tiny_model.PATH.glob("tokenizer*"):
                shutil.copy(file, draft)
            with suppress(OSError):  # another process was first
                draft.rename(path)
    return str(path)


def _write(family, folder, vocabulary):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    end = vocabulary - 1
    tokens = {"vocab_size": vocabulary, "bos_token_id": end, "eos_token_id": end}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**_COMMON | CONFIGS[family], **tokens)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a state that fades within a few tokens would hide its damage
            weight.data.fill_(-6)
    model.save_pretrained(folder)
    if family == "compressed":
        _rename_as_deepseek_does(Path(folder))


def _rename_as_deepseek_does(folder):
    """vLLM reads only the makers' form of this checkpoint."""
    from safetensors.torch import load_file, save_file

    weights = load_file(file := folder / "model.safetensors")
    renamed = {"model.": "", "head.hc": "head", "embed_tokens": "embed", ".norm.": ".kv_norm."}
    renamed["compressor.kv_norm"] = "compressor.norm"
    for old, new in renamed.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    save_file(weights, file)
    config = json.loads((file := folder / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"):
        del config[key]
    config |= CONFIGS["compressed"] | {"topk_method": "noaux_tc", "rope_scaling": _YARN}
    file.write_text(json.dumps(config))


if __name__ == "__main__":
    _write(sys.argv[1], sys.argv[2], int(sys.argv[3]))
