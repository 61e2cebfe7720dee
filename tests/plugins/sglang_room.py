"""Run by SGLang's Python: the room that is asked for a shadow, which only a GPU would reserve."""

from types import SimpleNamespace
from unittest import mock

from sglang.srt.environ import envs
from transformers import Qwen3Config

from shadow_plugins.sglang import ranks, sizing, worker


def room_for(transport, is_multimodal=True):
    config, asked = Qwen3Config(), []
    options = SimpleNamespace(chunked_prefill_size=2048, tp_size=1, mm_feature_transport=transport)
    model = SimpleNamespace(hf_text_config=config, hidden_size=config.hidden_size, context_len=4096)
    model.is_multimodal = is_multimodal
    rank = SimpleNamespace(first=True, kv_budget=lambda _, __, room: asked.append(room) or 1)
    with (
        mock.patch.multiple(worker, rank=rank, mem_fraction=0.9, create=True),
        mock.patch.object(ranks, "connect", ranks.Ranks),
    ):
        sizing.kv_budget(
            None, SimpleNamespace(server_args=options, model_config=model, mambaish_config=None), 80
        )
    return asked[0]


if __name__ == "__main__":
    usual = room_for("cpu")
    assert room_for("cuda_ipc", is_multimodal=False) == usual
    assert room_for("cuda_ipc") == usual + 2**30
    with envs.SGLANG_MM_FEATURE_CACHE_MB.override(3072):
        assert room_for("cuda_vmm") == usual + 3 * 2**30
