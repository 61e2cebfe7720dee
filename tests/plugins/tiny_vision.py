"""Run by an engine's Python: writes a tiny Qwen3-VL, in which token N is the word `tN`."""

import sys

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

VOCABULARY = 16_384
MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = """{% for message in messages %}t2
{% if message.content is string %}{{ message.content }}
{% else %}{% for part in message.content %}{% if 'text' in part %}{{ part.text }}
{% else %}<|vision_start|><|image_pad|><|vision_end|> {% endif %}{% endfor %}{% endif %}
{% endfor %} t3"""


def write(folder):
    ids = {name: VOCABULARY - 1 - n for n, name in enumerate(MARKS)}
    shape = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.06}
    text = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "head_dim": 64, "eos_token_id": 1}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 8192}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6}
    text["rope_parameters"] |= {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
    encoder = {"depth": 2, "deepstack_visual_indexes": [0], "num_heads": 4, "out_hidden_size": 256}
    parts = {"text_config": shape | text, "vision_config": shape | encoder}
    torch.manual_seed(0)
    config = transformers.Qwen3VLConfig(**parts, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)

    named = {ids[name]: mark for name, mark in MARKS.items()}
    words = Tokenizer(WordLevel({named.get(n, f"t{n}"): n for n in range(VOCABULARY)}, "t0"))
    words.pre_tokenizer = WhitespaceSplit()
    # SGLang decodes a chat, and then looks for the marks with no spaces between them.
    words.decoder = decoders.Sequence([decoders.Replace(Regex("^t"), " t"), decoders.Fuse()])
    words.add_special_tokens([*MARKS.values()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    pixels = {"patch_size": 16, "size": {"shortest_edge": 1 << 12, "longest_edge": 1 << 16}}
    images = transformers.Qwen2VLImageProcessor(**pixels)
    videos = transformers.Qwen3VLVideoProcessor(**pixels)
    transformers.Qwen3VLProcessor(images, tokenizer, videos, TEMPLATE).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    write(sys.argv[1])
