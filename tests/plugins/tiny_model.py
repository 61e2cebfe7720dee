"""A two-layer Llama with seeded random weights, which the tests write for themselves.

Its words mean nothing, but each depends on the whole context, so a wrong cache changes them. Left
alone it writes printable ASCII and never ends; a grammar can make it write anything.
"""

import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from tests.harness import ROOT

TOKENIZER = "distilbert/distilgpt2"
VOCABULARY, HIDDEN, LAYERS, HEADS, KV_HEADS, HEAD = 16_384, 256, 2, 4, 2, 64
KV_BYTES_PER_TOKEN = LAYERS * 2 * KV_HEADS * HEAD * 4
END = "<|endoftext|>"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Named for this file's contents, so that an edit here writes a new model.
PATH = ROOT / ".models" / f"tiny-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]}"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 2 * HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": True,
    "bos_token_id": VOCABULARY - 1,
    "eos_token_id": VOCABULARY - 1,
    "torch_dtype": "float32",
}


def _tokenizer():
    """GPT-2's bytes and its earliest merges, with the end token last."""
    from huggingface_hub import hf_hub_download

    tokenizer = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_bytes())
    model, last = tokenizer["model"], VOCABULARY - 1
    model["vocab"] = {token: n for token, n in model["vocab"].items() if n < last} | {END: last}
    model["merges"] = model["merges"][: last - 256]
    tokenizer["added_tokens"][0]["id"] = last
    return tokenizer


def _reluctance(token):
    """Blanks come last, or a JSON grammar would let the model write them for ever."""
    text = token.lstrip("Ġ")  # how a byte-level vocabulary spells a space
    if not text.strip("ĊĉčĠ"):
        return 3
    return 1 if text.isascii() and token != END else 2


def _weights(vocabulary):
    chance = np.random.default_rng(0)

    def matrix(rows, columns, gain=1.0):
        return chance.normal(0, gain / columns**0.5, (rows, columns))

    # No layer reads or writes dimension 0, so it carries a bias from the embedding to the logits.
    others = np.arange(HIDDEN) > 0
    embedding = chance.normal(0, 1, (VOCABULARY, HIDDEN))
    embedding[:, 0] = [4 * _reluctance(token) for token in sorted(vocabulary, key=vocabulary.get)]
    # Random signs, or tied weights would have each token predict itself.
    final = np.where(others, chance.choice([-0.25, 0.25], HIDDEN), -4)
    weights = {"model.embed_tokens.weight": embedding, "model.norm.weight": final}
    for number in range(LAYERS):
        layer = {
            "input_layernorm": others,
            "self_attn.q_proj": matrix(HEADS * HEAD, HIDDEN, 2),
            "self_attn.k_proj": matrix(KV_HEADS * HEAD, HIDDEN),
            "self_attn.v_proj": matrix(KV_HEADS * HEAD, HIDDEN),
            "self_attn.o_proj": matrix(HIDDEN, HEADS * HEAD, 2) * others[:, None],
            "post_attention_layernorm": others,
            "mlp.gate_proj": matrix(2 * HIDDEN, HIDDEN),
            "mlp.up_proj": matrix(2 * HIDDEN, HIDDEN),
            "mlp.down_proj": matrix(HIDDEN, 2 * HIDDEN) * others[:, None],
        }
        weights |= {f"model.layers.{number}.{name}.weight": value for name, value in layer.items()}
    return {name: value.astype(np.float32) for name, value in weights.items()}


def write():
    """Make sure that PATH holds the model. Several processes may do so at once."""
    if PATH.exists():
        return
    from safetensors.numpy import save_file

    tokenizer = _tokenizer()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"bos_token": END, "eos_token": END, "clean_up_tokenization_spaces": False}
    files = {"config": CONFIG, "tokenizer": tokenizer, "tokenizer_config": settings}
    PATH.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PATH.parent) as scratch:
        (draft := Path(scratch, "model")).mkdir()
        for name, contents in files.items():
            (draft / f"{name}.json").write_text(json.dumps(contents))
        weights = _weights(tokenizer["model"]["vocab"])
        save_file(weights, draft / "model.safetensors", {"format": "pt"})
        with suppress(OSError):  # another process was first
            draft.rename(PATH)
