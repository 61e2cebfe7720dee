"""What `doctor` says of an engine's command."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from shadow_core.cli.families import families_of

_WORST_FIRST = ("off", "cold", "unknown", "kept")


class Reading(Struct):
    """What the engine's own parser and the plugin made of the command."""

    engine: str
    warning: str | None
    refused: list[str]
    parsed: bool = True
    cache: tuple[str, str] | None = None  # if the options alone keep it from being kept, and why
    config: dict[str, Any] | str = "the command does not parse"  # the model's, or why there is none
    has_spare: bool = True
    families: dict[str, str] = {}  # those that the options give another fate than the usual


def judge(reading: Reading, families: dict[str, str], cost: dict[str, Any]) -> dict[str, Any]:
    refused = list(reading.refused)
    fates = [("kept", "nothing in the options or the model's config.json is against it")]
    fates += [reading.cache] if reading.cache else []
    if isinstance(reading.config, str):
        fates.append(("unknown", reading.config))
    else:
        own = set(families_of(reading.config))
        for family, fate in (families | reading.families).items():
            if own.issuperset(family.split(" and ")):
                if fate == "refused":
                    refused.append(f"a model with {family} cannot have a shadow on this engine")
                fates.append((fate if fate in _WORST_FIRST else "cold", f"the model has {family}"))
    cache, reason = min(fates, key=lambda fate: _WORST_FIRST.index(fate[0]))
    spare = cost["spare_host_bytes"] if reading.has_spare else 0
    return {
        "engine": reading.engine,
        "parsed": reading.parsed,
        "accepted": not refused,
        "refused": refused,
        "warning": reading.warning,
        "cache": cache,
        "cache_reason": reason,
        "cost": cost | {"kv_share": round(cost["kv_share"], 3), "spare_host_bytes": spare},
    }


def lines(verdict: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Each has a mark, a topic and a text."""
    for refusal in verdict["refused"]:
        yield "FAIL", "command", refusal
    if verdict["accepted"]:
        yield "ok", "command", f"accepted for {verdict['engine']}"
    if verdict["warning"]:
        yield "warn", "version", verdict["warning"]
    if not verdict["parsed"]:
        return
    mark = "ok" if verdict["cache"] == "kept" else "warn"
    yield mark, "cache", f"{verdict['cache']}: {verdict['cache_reason']}"
    cost = verdict["cost"]
    size, share, spare = cost["gpu_bytes"] / 2**30, cost["kv_share"], cost["spare_host_bytes"]
    yield "info", "gpu", f"about {size:.1f} GiB on each GPU, which is {share:.0%} of the KV cache"
    more = f", and {spare / 2**30:.1f} GiB for a spare" if spare else ""
    yield "info", "host", f"a second engine's memory{more}"
    yield "info", "basis", f"these sizes were measured with {cost['measured_with']}"
