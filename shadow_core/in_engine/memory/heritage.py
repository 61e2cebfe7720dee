"""What an edition's first engine takes from the edition before it, on one device.

| What differs                                      | Weights | Cache |
| A flag that the fingerprint does not have         | shared  | kept  |
| The engine's version, or a key or layout of KV's  | shared  | cold  |
| The layout of the weights                         | its own | cold  |
| The model                                         | its own | cold  |

Its answers to the fixed prompts show that another version reads the weights alike. Nothing shows
that of the cache, which it would first read for a client.
"""

import json
from collections.abc import Collection
from typing import Any

import msgspec

from shadow_core.base.errors import OutOfMemory, ShadowError, TransientError, size_text
from shadow_core.base.logs import log
from shadow_core.in_engine import identity
from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.in_engine.memory import kv
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.in_engine.memory.weights import digest
from shadow_core.protocol import editions, records
from shadow_core.protocol.editions import Descent, Origins
from shadow_core.protocol.gms import Facts, Forerunner

_MODEL = "weights0"  # any that the engine loads later are its helpers, a drafter say


class Heritage:
    """For any other engine there is no edition before, and nothing is taken."""

    def __init__(
        self,
        link: KeeperLink,
        lease: Lease,
        fingerprint: dict[str, Any],
        cache_keys: Collection[str],
    ) -> None:
        self._lease, self._unshared = lease, link.folder.unshared(editions.own())
        self._before = before = lease.forerunner or Forerunner({}, {}, {})
        self.identity = identity.own(link)
        plain = json.loads(json.dumps(fingerprint, default=records.as_plain))
        keys = identity.differences(plain, before.fingerprint)
        parts = identity.differences(self.identity, before.facts.get("identity", {}))
        self._of_model = [key for key in keys if key not in ("engine", "--shadow-kv", *cache_keys)]
        self._of_model += filter(identity.bears_on_weights, parts)
        self._of_cache = [*keys, *filter(identity.bears_on_cache, parts)]
        self._is_same_model = lease.forerunner is not None and not self._of_model
        self._helpers_differ = bool({*keys} - {"engine", "--shadow-kv"})
        self._borrowed: set[str] = set()

    def borrow_weights(self, name: str) -> Any:
        """What the edition before sealed these weights with, or None if they are not ours."""
        sealed = self._before.facts.get("sealed", {}).get(name)
        if not self._is_same_model or (name != _MODEL and self._helpers_differ):
            if self._before.facts and name == _MODEL:
                log.info("the weights are new, since these differ: %s", ", ".join(self._of_model))
            return None
        if sealed is None or self._unshared.exists():
            self._of_cache.append("the layout of the weights")
            return None
        for page in self._before.pages:
            if page.partition("-")[0] == name:
                self._lease.borrow(page)
        self._borrowed.add(name)
        return sealed

    def check_layout(self, name: str, layout: str) -> None:
        """It is too late to load them elsewhere, so that is left to the next start."""
        if name in self._borrowed and self._before.facts[name] != layout:
            self._unshared.touch()
            raise TransientError("this engine lays out its weights anew, so it needs its own copy")

    def rules_out(self, name: str, fact: str) -> bool:
        """For a fact about these weights that only the engine which wrote them could judge."""
        return name in self._borrowed and not self._before.facts.get(fact)

    def kv_budget(self, memory_share: dict[str, Any]) -> int:
        """Beside an engine that serves there is no free memory to measure."""
        if (theirs := self._before.facts.get("memory_share")) != memory_share:
            old = "".join(f"keep {name} {value}, or " for name, value in (theirs or {}).items())
            raise ShadowError(
                f"{' and '.join(memory_share) or 'free memory'} cannot set a new KV size beside "
                f"an engine that serves; {old}give the size itself, or restart the worker"
            )
        return int(self._before.facts["kv_budget"])

    def compare_cache(self, name: str, value: Any) -> None:
        if self._before.facts.get(name) != value:
            self._of_cache.append(name)

    def settle(self, size: int, shared: bool, spare: int) -> dict[str, str]:
        """Take the KV pages if they hold our cache, or if there is no room for others.

        `spare` is the memory that is free. Returns the origins, as a fact.
        """
        own = self._lease.generation
        if not self._before.facts:
            return dict.fromkeys(Origins.__struct_fields__, own)
        keeps = shared and not self._of_cache
        if self._of_cache:
            changed = ", ".join(dict.fromkeys(self._of_cache))
            log.info("the cache will be cold, since these differ: %s", changed)
        pages = [page for page in self._before.pages if page.startswith(kv.PAGE_NAME)]
        reuses = shared and bool(pages) and (keeps or size > spare)
        # Deferred memory is found after the handover, when it is too late to refuse.
        freed = self._before.facts["kv_size"] if reuses or not shared else 0
        if size - freed > max(spare, 0):
            raise OutOfMemory(
                f"too little memory for the new KV cache: {size_text(size)} needed, "
                f"{size_text(max(spare, 0) + freed)} to be had"
            )
        for page in pages if reuses else ():
            self._lease.borrow(page)
        inherited = {"family": True, "model": self._is_same_model, "cache": keeps, "kv": reuses}
        inherited["weights"] = _MODEL in self._borrowed
        theirs = self._before.facts["origins"]
        return {name: theirs[name] if is_same else own for name, is_same in inherited.items()}

    def descent(self, facts: Facts) -> Descent:
        described = {
            "origins": facts["origins"],
            "server": digest(sorted(self.identity.items())),
            "reference": self._before.facts["probe"] if self._is_same_model else None,
            "borrows": bool(self._borrowed),
        }
        return msgspec.convert(described, Descent)
