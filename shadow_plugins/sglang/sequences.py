"""What a client has of one choice, and where a scheduler may go on from.

SGLang's outputs are cumulative: each has all of a sequence's text, tokens and logprobs so far.
A step notes what is new in one.
"""

from array import array
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from shadow_core.in_engine.streams.transcript import Step
from shadow_plugins.sglang.resume import FAILED

Output = dict[str, Any]
_FROM_BEFORE = ("id", "cached_tokens", "cached_tokens_details")
_LAST_OUTPUTS, _LAST_TOKENS, _LAST_CHARACTERS = 16, 16, 4


def _grows(key: str, value: Any) -> bool:
    return key.endswith("logprobs") and isinstance(value, list)


def cut_to_its_text(output: Output) -> None:
    """While an output waits to be passed on, its lists grow and its text does not."""
    meta, tokens = output["meta_info"], output["output_ids"]
    if not meta["finish_reason"] and len(tokens) > (count := meta["completion_tokens"]):
        output["output_ids"] = tokens[:count]
        meta |= {k: v[:count] for k, v in meta.items() if k.startswith("output_") and _grows(k, v)}


class Sequence:
    def __init__(self, index: int) -> None:
        self.index = index
        self.tokens = array("q")
        self.replayed: list[int] = []  # the first of them, in the form of SGLang's outputs
        self.text = ""
        self.prompt: int | None = None  # a checksum
        self.meta: dict[str, Any] = {}
        self.inherited: dict[str, Any] | None = None  # `meta` as the last engine left it
        self._ends: deque[tuple[int, int]] = deque(maxlen=_LAST_OUTPUTS)  # in tokens and text

    def apply(self, *steps: Step) -> None:
        self.text += "".join([step.get("text", "") for step in steps])  # each addition copies it
        for step in steps:
            self.tokens.extend(step["tokens"])
            self.prompt = step.get("prompt", self.prompt)
            for key, value in step.get("meta", {}).items():
                if _grows(key, value):
                    self.meta.setdefault(key, []).extend(value)
                else:
                    self.meta[key] = value

    def replay(self, steps: list[Step]) -> None:
        characters = len(self.text)
        self.apply(*steps)
        for step in steps:
            self.replayed += step["tokens"]
            if text := step.get("text"):
                characters += len(text)
                self._ends.append((len(self.replayed), characters))

    def output(self) -> Output:
        meta = self.meta | {"completion_tokens": len(self.replayed)}
        output = {"text": self.text, "output_ids": self.replayed, "meta_info": meta}
        return output | {"index": self.index}

    def whole_ends(self, decode: Callable[[list[int]], str]) -> list[tuple[int, int]]:
        """The last two outputs after which the detokeniser held no part of a character back."""

        def is_whole(end: tuple[int, int]) -> bool:
            tail = decode(self.replayed[max(end[0] - _LAST_TOKENS, 0) : end[0]])[-_LAST_CHARACTERS:]
            return tail[-1:] not in ("", "\ufffd") and self.text.endswith(tail, 0, end[1])

        return [*islice(filter(is_whole, reversed(self._ends)), 2)][::-1]

    def complete(self, output: Output) -> bool:
        """Give a live output what only the last engine knew. False if it is behind the client."""
        if self.inherited is None:
            return True
        meta = output["meta_info"]
        if (meta["finish_reason"] or {}).get("message") == FAILED:
            raise ValueError(FAILED)  # which SGLang sends to the client as an error
        if self.inherited.get("finish_reason") or (
            len(output["text"]) < len(self.text) and not meta["finish_reason"]
        ):
            return False
        for key, value in self.inherited.items():
            if _grows(key, value):
                meta[key] = value + meta.get(key, [])[len(value) :]
            elif key in _FROM_BEFORE:
                meta[key] = value
        return True

    def note(self, output: Output) -> Step:
        step = {"index": self.index, "tokens": list(output["output_ids"][len(self.tokens) :])}
        step["text"], meta = output["text"][len(self.text) :], {}
        for key, value in output["meta_info"].items():
            if _grows(key, value):
                if (new := value[len(self.meta.get(key, ())) :]) or key not in self.meta:
                    meta[key] = new
            elif key != "completion_tokens" and self.meta.get(key, ...) != value:
                meta[key] = value
        step |= ({"meta": meta} if meta else {}) | ({} if self.meta else {"prompt": self.prompt})
        self.apply(step)
        return step
