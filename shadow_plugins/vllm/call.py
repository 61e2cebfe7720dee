"""In the API server: what is noted of each engine output."""

from collections import deque
from typing import Any

from shadow_core.in_engine.streams.transcript import Step, Transcript
from shadow_plugins.vllm import replicas

_UNNOTED = ("routed_experts", "new_sampling_mask", "prompt_token_id_logprobs", "error")


class Call:
    """One call of `AsyncLLM.generate`: a prompt, and a sequence for each of its `n` choices."""

    def __init__(self, record: Transcript, streamed: bool, parsed: bool) -> None:
        self.record, self.number = record, record.new_call()
        self.streamed, self.parsed = streamed, parsed
        self.unsent: list[Any] | None = []  # engine requests, until vLLM has made them all
        self.prompt: int | None = None  # a checksum, until it has been noted
        self.replaying = False
        self.replayed = 0  # outputs that the route has yet to take
        self.pending: dict[int, deque[Step]] = {}
        self.request_ids: list[str] = []
        self._replicas: dict[int, int] = {}  # of each sequence, until it has been noted

    async def send(self, client: Any, index: int, request: Any) -> None:
        if (replica := replicas.place(client, request)) is not None:
            self._replicas[index] = replica
        await client.add_request_async(request)

    def note(self, index: int, output: Any) -> None:
        step: Step = {"index": index, "tokens": list(output.new_token_ids)}
        if self.prompt is not None:
            step["prompt"], self.prompt = self.prompt, None
        if index in self._replicas:
            step["replica"] = self._replicas.pop(index)
        if output.finish_reason is not None:
            step["finish"] = int(output.finish_reason), output.stop_reason
        if output.new_logprobs is not None:
            step["logprobs"] = [part.tolist() for part in output.new_logprobs[:3]]
        if output.new_prompt_logprobs_tensors is not None:
            step["prompt_logprobs"] = [p.tolist() for p in output.new_prompt_logprobs_tensors[:3]]
        if output.prefill_stats is not None:
            step["cached"] = output.prefill_stats.num_cached_tokens
            if any(getattr(output, name, None) is not None for name in _UNNOTED):
                self.record.lose()
        if output.kv_transfer_params and not self.streamed:  # they name this engine's blocks
            self.record.lose()
        if self.streamed:
            self.pending[index].append(step)
        else:
            self.record.record(self.number, [step])

    def steps_behind(self, output: Any) -> list[Step]:
        """With --stream-interval the newest steps may not be in this output yet."""
        steps = []
        for choice in output.outputs:
            pending, count = self.pending[choice.index], len(choice.token_ids)
            while pending and (count > 0 or choice.finish_reason):
                steps.append(pending.popleft())
                count -= len(steps[-1]["tokens"])
        return steps
