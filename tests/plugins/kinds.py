"""Many kinds of request, and what a client makes of their answers."""

import re

from tests.plugins.setups import CHAT_MODEL

STORY = "Once upon a time there was a lighthouse keeper who"
COUNT = "one, two, three, four, five, six, seven, eight,"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THOUGHT, CONCLUSION = "Let me see now.", "It is so."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
SCHEMA = {
    "type": "object",
    "properties": {
        name: {"enum": ["a red fox", "the old mill"]} for name in ("who", "where", "why")
    },
    "required": ["who", "where", "why"],
    "additionalProperties": False,
}
COMMON = {"model": CHAT_MODEL, "temperature": 0, "max_tokens": 24}
# With only four words to choose from, the model must repeat itself.
REPETITIVE = {
    "prompt": "la la la la",
    "logit_bias": dict.fromkeys(("257", "262", "284", "286"), 50),
}
PENALISED = REPETITIVE | {"frequency_penalty": 1.5, "presence_penalty": 0.5}


def kinds(engine):
    """Request bodies by name. Those with `messages` are for the chat route."""

    def dictate(text):
        return engine.regex(re.sub(r"([{}.?*+()|\[\]])", r"\\\1", text).replace("\n", r"\n"))

    def chat(text, **fields):
        return {"messages": [{"role": "user", "content": text}], **engine.chat_fields, **fields}

    schema = {"type": "json_schema", "json_schema": {"name": "tale", "schema": SCHEMA}}
    bodies = {
        "plain": {"prompt": STORY},
        "stop string": {
            "prompt": STORY,
            "stop": ["three, four", "two, five"],
            "max_tokens": 48,
            **dictate(COUNT),
        },
        "split characters": {"prompt": STORY, "max_tokens": 60, **dictate("🦊狐🌊 ünï 灯台🕯")},
        "several prompts": {"prompt": [STORY, COUNT]},
        "logprobs": {"prompt": STORY, "logprobs": 2},
        "echo": {"prompt": COUNT, "echo": True, "logprobs": 1},
        "least tokens": {"prompt": COUNT, "stop": ["e"], "min_tokens": 14},
        # Engines refuse n above 1 with a temperature of 0. With one candidate it is the same.
        "n": chat("Name a colour.", n=2, temperature=1, top_k=1, ignore_eos=True),
        "chat logprobs": chat("Tell me a story.", logprobs=True, top_logprobs=2),
        "schema": chat("Tell me a story.", response_format=schema, max_tokens=80),
        "reasoning": chat(
            "Why?", max_tokens=48, **dictate(f"<think>{THOUGHT}</think>{CONCLUSION}")
        ),
        # vLLM looks for a call only once reasoning has ended, which it may do in the prompt.
        "tool call": chat("Weather? </think> ", tools=TOOLS, max_tokens=80, **dictate(CALL)),
    }
    if engine.name == "vllm":  # its parser may also drop text before an end token that comes alone
        bodies["reasoning"] |= {"stop": [CONCLUSION], "include_stop_str_in_output": True}
    if engine.penalties_ignore_batching:
        bodies["penalties"] = PENALISED
    if engine.has_seeds:
        bodies["seed"] = {"prompt": STORY, "temperature": 1, "seed": 7}
    return {name: COMMON | body for name, body in bodies.items()}


def both_ways(engine, **fields):
    """Every kind's body, by its name and whether it is streamed."""
    whole = {(name, False): body | fields for name, body in kinds(engine).items()}
    return whole | {(name, True): streamed(body) for (name, _), body in whole.items()}


def route(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def streamed(body):
    return body | {"stream": True, "stream_options": {"include_usage": True}}


def _was_parsed_late(parts, last):
    """Whether a stock parser misread the `reasoning` stream, as it may if its server is behind.

    One event then has several tokens. SGLang's parser misses a `</think>` that begins inside an
    event and ends in a later one. vLLM's drops what follows a `</think>` in the last event.
    """
    if "content" in parts or last.get("finish_reason") != "stop" or "delta" not in last:
        return False
    missed = parts.get("reasoning") == f"{THOUGHT}</think>{CONCLUSION}"
    return missed or (parts.get("reasoning") == THOUGHT and bool(last["delta"].get("reasoning")))


def assemble(events):
    """A stream's events, or one whole response, as an answer that can be compared."""
    answer = {"choices": {}, "usage": None}
    for event in events:
        assert "error" not in event, event
        if usage := event.get("usage"):
            answer["usage"] = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in event["choices"]:
            parts = answer["choices"].setdefault(choice["index"], {})
            message = (
                choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            )
            logprobs = choice.get("logprobs") or {}
            new = {key: message.get(key) for key in ("role", "content", "reasoning")}
            new["reasoning"] = new["reasoning"] or message.get("reasoning_content")
            new["finish"] = choice.get("finish_reason")
            calls = message.get("tool_calls") or ()  # one call may be in several parts
            new["ids"] = "".join("x" for call in calls if call.get("id"))
            for key in ("name", "arguments"):
                new[key] = "".join(call["function"].get(key) or "" for call in calls)
            entries = logprobs.get("content") or ()
            new["tokens"] = logprobs.get("tokens") or [entry["token"] for entry in entries]
            new["logprobs"] = logprobs.get("token_logprobs") or [e["logprob"] for e in entries]
            for key, value in new.items():
                if value:
                    parts[key] = parts[key] + value if key in parts else value
            if _was_parsed_late(parts, choice):
                parts |= {"reasoning": THOUGHT, "content": CONCLUSION}
    return answer


def assert_same(ours, theirs, name):
    def without_logprobs(answer):
        choices = {i: {**parts, "logprobs": None} for i, parts in answer["choices"].items()}
        return answer | {"choices": choices}

    assert without_logprobs(ours) == without_logprobs(theirs), name
    for index, parts in theirs["choices"].items():
        pairs = zip(
            ours["choices"][index].get("logprobs", ()), parts.get("logprobs", ()), strict=True
        )
        assert all(a == b or abs(a - b) < 0.01 for a, b in pairs), name
