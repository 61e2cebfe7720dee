"""An SGLang plugin for the tests' environment only: it lets the CUDA build run on a plain CPU."""


def register():
    import xgrammar
    from sglang.srt.constrained import xgrammar_backend
    from sglang.srt.layers.rotary_embedding import base

    base._is_cpu = True  # or it imports vLLM
    # These two would pin memory and launch a Triton kernel.
    xgrammar_backend._allocate_token_bitmask = lambda vocab_size, batch_size: (
        xgrammar.allocate_token_bitmask(batch_size, vocab_size)
    )
    xgrammar_backend.XGrammarGrammar.apply_vocab_mask = lambda _, logits, vocab_mask: (
        xgrammar.apply_token_bitmask_inplace(logits, vocab_mask)
    )
