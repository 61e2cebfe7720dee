"""The memory of one engine process that owns a device. This is what plugins call."""

import hashlib
import json
import mmap
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shadow_core.base.errors import OutOfMemory, ShadowError, size_text
from shadow_core.base.logs import log
from shadow_core.in_engine.keeper_link import KeeperLink, die_on_signals
from shadow_core.in_engine.memory.arena import SCRATCH, too_little
from shadow_core.in_engine.memory.checksums import WORD, DeviceChecksums, HostChecksums, stripes_of
from shadow_core.in_engine.memory.heritage import Heritage
from shadow_core.in_engine.memory.host_tier import HostTier
from shadow_core.in_engine.memory.kv import FREED_WITHIN, KvMemory
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.pages.backend import HOST, Backend
from shadow_core.pages.devices import open_backend
from shadow_core.protocol import editions
from shadow_core.protocol import engine as orders
from shadow_core.protocol.gms import Facts

if TYPE_CHECKING:
    from shadow_core.in_engine.memory.weights import Weights

# A CUDA context with its libraries, and the graphs: what a shadow holds that torch cannot count
# before the KV size has to be chosen.
UNCOUNTED = 3 << 29
_PINNED = [1 << bits for bits in range(10, 23)]
_OFFLOADED = "offloaded"  # the name of a page
_CHECKPOINT_FILES = (".safetensors", ".bin", ".pt", ".gguf")


class Rank:
    """An edition's first engine decides and records; every later one takes its pages and facts.

    Nothing is published until that engine has parked, so a start that fails leaves nothing.
    """

    def __init__(
        self,
        link: KeeperLink,
        device: str,
        number: int,
        fingerprint: dict[str, Any],
        cache_keys: Collection[str] = (),
        memory_share: dict[str, Any] | None = None,
    ) -> None:
        """A key of the fingerprint bears on the model, unless it is `engine` or in `cache_keys`.

        `memory_share` has the option from which the engine works out its KV size, and its value.
        """
        die_on_signals()
        link.wait_for_turn(device)
        self._link, self._number, self.device = link, number, device
        self._backend = open_backend(device)
        self._fingerprint = fingerprint | {"--shadow-kv": link.kv}
        self._memory_share = memory_share or {}
        link.progress("waiting for GMS", waiting=True)
        self._lease = Lease(link.folder, device, f"rank{number}", self._fingerprint, editions.own())
        link.progress("setting up the device")
        self._writer = self._lease.facts is None
        self.first = self._writer and self._lease.forerunner is None  # alone on the device
        self._heritage = Heritage(link, self._lease, self._fingerprint, cache_keys)
        self._facts: Facts = self._lease.facts or {"identity": self._heritage.identity}
        self._sealed: dict[str, Any] = self._facts.setdefault("sealed", {})
        self._weights: list[Weights] = []
        self.kv = KvMemory(self._backend, self._lease)
        self._shared = link.kv == "shared"
        link.offer(orders.Describe, self._describe)
        link.offer(editions.GetDescent, lambda _: self._heritage.descent(self._settle()))
        self.takes_images, self._has_experts, self.replica = False, False, 0
        link.offer(orders.Seal, self._seal)
        link.offer(orders.Trim, self._trim)
        link.offer(orders.ParkMemory, self._park)
        link.offer(orders.Wipe, lambda _: self.kv.wipe())
        link.wait_for_device = self._backend.synchronize
        self.checksums: DeviceChecksums = HostChecksums([], 0, 0)
        self.host_tier: HostTier | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device != HOST

    def require_free(self, size: int, purpose: str) -> None:
        if size > self._backend.memory()[0]:
            raise too_little(self._backend, size, purpose)

    def load(
        self,
        loader: Callable[[], Any],
        model_of: Callable[[Any], Any] = lambda x: x,
        kind: Callable[[Backend, Lease, str, Any], "Weights"] | None = None,
    ) -> Any:
        """Run the engine's loader, and leave the model that it returns on shared pages."""
        name = f"weights{len(self._weights)}"
        if self._writer and (borrowed := self._heritage.borrow_weights(name)) is not None:
            self._sealed[name] = borrowed
        sealed = self._sealed.get(name)
        if sealed is None and not self._writer:
            raise ShadowError("this engine loads more models than the first, so cannot share")
        self._link.progress("loading weights" if sealed is None else "mapping the shared weights")
        weights = (kind or self._kind_of_weights())(self._backend, self._lease, name, sealed)
        self._weights.append(weights)
        with weights.loading():
            result = loader()
        model = model_of(result)
        if self.on_gpu:
            self._has_experts |= any("experts" in name for name, _ in model.named_parameters())
        layout = weights.layout(model)
        if self._decide(name, lambda: layout) != layout:
            raise ShadowError("this engine laid out its weights unlike the first, so cannot share")
        self._heritage.check_layout(name, layout)
        weights.share(model)
        fills = f"fills{len(self._weights)}"
        if weights.has_addresses() or self._heritage.rules_out(name, fills):
            self._facts.pop(fills, None)
        self._link.progress("compiling and measuring")
        return result

    def _kind_of_weights(self) -> Callable[[Backend, Lease, str, Any], "Weights"]:
        from shadow_core.in_engine.memory.cuda_weights import CudaWeights
        from shadow_core.in_engine.memory.host_weights import HostWeights

        return CudaWeights if self.on_gpu else HostWeights

    def read_checkpoint(self, read: Callable[[], object], only_copies: bool) -> None:
        """Call `read`, unless the first engine found that it only fills existing tensors."""
        weights, fact = self._weights[-1], f"fills{len(self._weights)}"
        if not self._writer and self._facts.get(fact) and not self._link.cautious:
            log.info("the weights are in GMS, so the checkpoint is not read")
            return
        weights.reading()
        before = weights.allocations()
        read()
        self._decide(
            fact, lambda: only_copies and before is not None and before == weights.allocations()
        )

    def kv_budget(
        self, measure: Callable[[], int], fixed: bool, activations: int = 0, trial: int = 0
    ) -> int:
        """Bytes for KV: what the engine would take alone, less room for a shadow at its peak.

        Only the first engine measures: beside it there is no free memory to find.
        `activations` is for an engine that has not yet run the model, and so has had no peak.
        `trial` is the size of a trial KV pool that each engine holds while it measures.
        """

        def leave_room() -> int:
            self._facts["memory_share"] = None if fixed else self._memory_share
            if not (self.first or fixed):
                return self._heritage.kv_budget(self._memory_share)
            budget = measure()
            if not (self.on_gpu and self.first):
                return budget
            import torch

            weights = sum(weights.size for weights in self._weights)
            stats = torch.cuda.memory_stats()
            peak = max(stats["allocated_bytes.all.peak"] - weights, activations)
            peak += sum(weights.private for weights in self._weights)
            room = peak + trial + SCRATCH + UNCOUNTED
            torch.cuda.empty_cache()
            if not fixed and budget <= room:
                raise OutOfMemory(
                    f"too little memory for KV beside a shadow: more than {size_text(room)} "
                    f"needed, {size_text(max(budget, 0))} free within the engine's memory limit"
                )
            budget = budget if fixed else budget - room
            self.require_free(budget + room - trial, "the KV cache and a shadow")
            log.info("KV gets %s, which leaves %s for a shadow", *map(size_text, (budget, room)))
            return budget

        return int(self._decide("kv_budget", leave_room))

    def defer_kv(self, reason: str | None) -> None:
        """If there is a reason why this model's cache cannot outlive an engine, do not keep it."""
        if reason and self._shared:
            log.warning("using --shadow-kv deferred: %s", reason)
            self._shared = False

    @contextmanager
    def kv_allocation(
        self, wanted: Callable[[int], bool], may_be_empty: bool = False
    ) -> Iterator[None]:
        """The scope in which the engine makes KV tensors, whose sizes in bytes are `wanted`."""
        from shadow_core.in_engine.memory.tensors import Zeros

        before = self.kv.size
        with Zeros(self.on_gpu, wanted, self.kv.take):
            yield
        if self.kv.size == before and not may_be_empty:
            raise ShadowError("the engine made its KV cache in a way that our hook does not cover")
        self._link.progress("capturing graphs and warming up")

    def watch_kv(self, tensors: list[Any], units: int) -> None:
        """These are all the KV tensors, and a dimension of each counts the engine's blocks."""
        if not self._shared:
            return
        try:
            stripes = stripes_of(tensors, units)
        except ShadowError as error:
            return self.defer_kv(f"the cache cannot be checked: {error}")
        layout = stripes, units, self.kv.take(units * WORD)
        if self.on_gpu:
            from shadow_core.in_engine.memory.cuda_checksums import CudaChecksums

            self.checksums = CudaChecksums(*layout, tensors[0].device)
        else:
            self.checksums = HostChecksums(*layout)
        return None

    def offload_to_host(self, count: int, length: int, parts: int = 1) -> HostTier:
        """Memory for this many chunks, which every engine maps. A new edition borrows it too."""
        size, lease = HostTier.size(count, length), self._lease
        self.agree("memory for offloading", size, bears_on_cache=False)
        if self._writer and lease.forerunner and lease.forerunner.pages.get(_OFFLOADED) == size:
            lease.borrow(_OFFLOADED)
        elif self._writer:
            try:
                lease.allocate(_OFFLOADED, size, host=True)
            except OutOfMemory:
                raise too_little(open_backend(HOST), size, "offloading") from None
        self._link.progress("mapping the memory for offloading")
        self.host_tier = HostTier(mmap.mmap(lease.pages[_OFFLOADED].fd, size), count, length, parts)
        return self.host_tier

    def origin_of_cache(self) -> bytes:
        """The same in all engines that may use each other's KV."""
        origin = self._facts["origins"]["cache"] if self._shared else secrets.token_hex()
        return hashlib.sha256(origin.encode()).digest()[:8]

    def park_until_promoted(self, needed: int) -> None:
        """For an engine that parks early. Returns once `needed` bytes are free for its KV."""
        promoted = threading.Event()
        self._link.offer(orders.Unpark, lambda _: promoted.set())
        promoted.wait()
        deadline = time.monotonic() + FREED_WITHIN
        while needed > self._backend.memory()[0] and time.monotonic() < deadline:
            time.sleep(0.01)
        self.require_free(needed, "the KV cache")
        self._link.progress("capturing graphs and warming up")

    def agree(self, name: str, value: Any, bears_on_cache: bool = True) -> None:
        """Refuse to go on unless the first engine had this value too. `name` is for operators."""
        value = json.loads(json.dumps(value))
        if (first := self._decide(name, lambda: value)) != value:
            raise ShadowError(f"this engine's {name} is {value!r}, but the first's is {first!r}")
        if bears_on_cache:
            self._heritage.compare_cache(name, value)

    def _decide(self, fact: str, decide: Callable[[], Any]) -> Any:
        if self._writer:
            self._facts[fact] = decide()
        return self._facts.get(fact)

    def _settle(self) -> Facts:
        """Call once the engine has made its KV cache."""
        self.agree("shared KV size", self.kv.size * self._shared)
        if "origins" not in self._facts:
            self._facts["kv_size"] = self.kv.size
            spare = self._backend.memory()[0] - UNCOUNTED * self.on_gpu
            self._facts["origins"] = self._heritage.settle(self.kv.size, self._shared, spare)
        return self._facts

    def _describe(self, _: orders.Describe) -> orders.RankDescription:
        return orders.RankDescription(
            rank=self._number,
            device=self.device,
            fingerprint=self._fingerprint,
            generation=self._heritage.descent(self._settle()).origins.cache,
            shared=self._shared and self.kv.size > 0,
            probe=self._facts.get("probe"),
            takes_images=self.takes_images,
            replica=self.replica,
            has_experts=self._has_experts,
        )

    def _seal(self, _: orders.Order[Any]) -> None:
        for number, weights in enumerate(self._weights):
            if (name := f"weights{number}") not in self._sealed:
                self._sealed[name] = weights.seal()

    def _trim(self, _: orders.Trim) -> None:
        if self.on_gpu:
            import torch

            self._backend.synchronize()
            torch.cuda.empty_cache()
            # torch caches these for a takeover's uploads. The driver is slow to give any then.
            pinned = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in 2 * _PINNED]
            del pinned

    def _park(self, order: orders.ParkMemory) -> dict[str, int]:
        self._seal(order)
        self.kv.park(self._shared)
        if self._lease.facts is None:
            self._lease.commit(self._facts | {"probe": order.probe})
        memory = {"weights": sum(weights.size for weights in self._weights), "kv": self.kv.size}
        if self.on_gpu:
            import torch

            self._backend.synchronize()  # which also makes ours the device that torch reports on
            pooled = sum(weights.pooled - weights.private for weights in self._weights)
            memory["private"] = torch.cuda.memory_reserved() - pooled
        return memory


def checkpoint_stamp(model: str) -> str | None:
    """Changes when the files of a local checkpoint do, so that old pages are not taken for new."""
    path = Path(model)
    files = sorted(path.iterdir()) if path.is_dir() else [path] if path.is_file() else []
    stats = [(file.name, file.stat()) for file in files if file.suffix in _CHECKPOINT_FILES]
    described = repr([(name, stat.st_size, int(stat.st_mtime)) for name, stat in stats])
    return hashlib.sha256(described.encode()).hexdigest()[:16] if stats else None
