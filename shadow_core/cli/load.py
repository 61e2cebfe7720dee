"""Streams as a client sees them, for the drill and the benchmarks."""

import json
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp


@dataclass
class Stream:
    """Times are on the monotonic clock, which the engines share."""

    sent: float = field(default_factory=time.monotonic)
    times: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # tokens so far, at each event
    usage: dict[str, Any] | None = None
    finished: bool = False
    error: str | None = None

    def pause_after(self, moment: float) -> float | None:
        """The longest wait between two events that ended after this moment."""
        return max((b - a for a, b in pairwise(self.times) if b > moment), default=None)

    async def run(self, session: aiohttp.ClientSession, url: str, **fields: Any) -> "Stream":
        body = {"temperature": 0, "ignore_eos": True, "stream": True, **fields}
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        self.sent = time.monotonic()
        try:
            async with session.post(url + route, json=body) as response:
                if not response.ok:
                    self.error = f"{response.status}: {(await response.text())[:200]}"
                    return self
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        self._take(json.loads(line[6:]))
        except aiohttp.ClientError as error:
            self.error = repr(error)
        if not self.finished:
            self.error = self.error or "the stream just stopped"
        return self

    def _take(self, event: dict[str, Any]) -> None:
        if "error" in event:
            self.error = str(event["error"])
        self.usage = event.get("usage") or self.usage
        for choice in event.get("choices", ()):
            self.times.append(time.monotonic())
            self.counts.append(self.usage["completion_tokens"] if self.usage else len(self.times))
            self.texts.append(choice.get("text", ""))
            self.finished = bool(choice.get("finish_reason"))
