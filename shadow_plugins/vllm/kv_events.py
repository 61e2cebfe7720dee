"""`--kv-events-config`: vLLM's publisher keeps its settings, and the relay has its sockets."""

import argparse
import time
from typing import Any

from shadow_core.base.settings import KvEvents
from shadow_core.in_engine import event_settings
from shadow_core.in_engine.announcer import Announcer, batch_of
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.protocol.kv_events import ALL_ON_DEVICE, KEY_BYTES, Holdings

_NUMBER = 8  # bytes of a hash that is published as a number

_publisher: "Publisher | None" = None


def _is_on(config: Any) -> bool:
    return bool(config and config.enable_kv_cache_events and config.publisher != "null")


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    config = args.kv_events_config
    return event_settings.unsupported(config) if _is_on(config) else {}


def settings_of(args: argparse.Namespace) -> KvEvents | None:
    from vllm.distributed import kv_events

    if not _is_on(config := args.kv_events_config):
        return None
    binds = event_settings.is_everywhere(config.endpoint)
    return event_settings.of(config, kv_events, args.data_parallel_size, binds, True)


def leave_to_relay(_original: Original, _zmq: Any) -> None:
    pass


def publish(_original: Original, _zmq: Any, batch: Any) -> None:
    if _publisher is not None:
        _publisher.publish(batch)


def _key(event: Any, block: int | bytes) -> bytes:
    """The end of the key by which vLLM's pool knows the block."""
    end = block.to_bytes(_NUMBER) if isinstance(block, int) else block[-_NUMBER:]
    return end + int(event.group_idx or 0).to_bytes(KEY_BYTES - _NUMBER)


def _removal(event: Any, block: int | bytes) -> Any:
    from vllm.distributed.kv_events import BlockRemoved

    return BlockRemoved([block], medium=event.medium, group_idx=event.group_idx)


class Publisher:
    """In the engine core. It does nothing unless the user has asked for events."""

    def __init__(self, link: KeeperLink, core: Any, replica: int) -> None:
        global _publisher
        self._manager, config = core.scheduler.kv_cache_manager, core.vllm_config.kv_events_config
        self._replica, self._is_on = replica, _is_on(config)
        self._announcer = Announcer(link.folder, self._replica, config and config.max_queue_size)
        link.before_parking(self._manager.take_events)  # those of our own requests
        link.before_parking(self._announcer.begin)
        _publisher = self

    def publish(self, batch: Any) -> None:
        batch.data_parallel_rank = self._replica
        self._announcer.tell(batch_of(batch, _key, _removal, ALL_ON_DEVICE))

    def flush(self) -> None:
        """vLLM publishes only as a step ends."""
        if self._is_on:
            if events := self._manager.take_events():
                from vllm.distributed.kv_events import KVEventBatch

                self.publish(KVEventBatch(time.time(), events))
            self._announcer.catch_up()

    def report_holdings(self) -> None:
        """Once every kept block has been checked."""
        if self._is_on:
            self.flush()
            cached = self._manager.block_pool.cached_block_hash_to_block._cache
            self._announcer.tell(Holdings(b"".join([key[-KEY_BYTES:] for key in cached])))

    def report_offloaded(self, keys: list[bytes]) -> None:
        if self._is_on:
            ends = b"".join([key[-KEY_BYTES:] for key in keys])
            self._announcer.tell(Holdings(ends, are_offloaded=True))
