"""Kill an engine once for each family of model, and print a table of what was kept.

    python -m benchmarks.families vllm -- vllm serve {} --kv-cache-memory-bytes 2000000000 ...

`{}` is the model's folder. The families start side by side, so the command must leave room for all.
"""

from benchmarks import trials
from benchmarks.trials import Case

_PLAIN = {
    name: Case(name)
    for name in ("dense", "vision", "recurrent", "mixed", "sliding", "sinks", "latent")
}
_DRAFTING = "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 2"
VLLM = _PLAIN | {
    # In 16 bits this model's slow decay is rounded away, and decoding drifts far from a prefill.
    "recurrent": Case(
        "recurrent",
        "--enable-prefix-caching --gdn-prefill-backend triton --mamba-ssm-cache-dtype float32",
    ),
    "mixed": Case("mixed", "--attention-backend TRITON_ATTN"),
    "latent": Case("latent", "-sc.method mtp -sc.num_speculative_tokens 1"),
    "draft": Case("dense", "-sc.method draft_model -sc.model {} -sc.num_speculative_tokens 2"),
}
SGLANG = _PLAIN | {
    # It works these out only for a Gemma 4 that also has an encoder.
    "mixed": Case(
        "mixed",
        "--json-model-override-args "
        '{"head_dim":512,"v_head_dim":512,"swa_head_dim":256,"swa_v_head_dim":256,'
        '"swa_num_key_value_heads":8}',
    ),
    "latent": Case("latent", f"--speculative-algorithm EAGLE {_DRAFTING}"),
    "draft": Case(
        "dense", "--speculative-algorithm STANDALONE --speculative-draft-model-path {} " + _DRAFTING
    ),
}
COLUMNS = {"Hits kept": "{hits[0]} of {hits[1]}"}

if __name__ == "__main__":
    trials.main(__doc__, "family", {"vllm": VLLM, "sglang": SGLANG}, COLUMNS)
