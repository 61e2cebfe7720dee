"""`--kv-events-config`: vLLM's publisher keeps its settings, and the relay has its sockets."""

import argparse
import time
from typing import Any

import msgspec

from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import KvEvents
from shadow_core.in_engine.announcer import Announcer
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.protocol.kv_events import KEY_BYTES, Batch, Holdings

_NUMBER = 8  # bytes of a hash that is published as a number

_publisher: "Publisher | None" = None


def _is_on(config: Any) -> bool:
    return bool(config and config.enable_kv_cache_events and config.publisher != "null")


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    if not _is_on(config := args.kv_events_config):
        return {}
    given = [str(config.endpoint), str(config.replay_endpoint)]
    found = {
        "with --shadow-join": vars(args).get("shadow_join"),
        "with a publisher other than zmq": config.publisher != "zmq",
        "with port 0": any(endpoint.endswith(":0") for endpoint in given),
        "with inproc://": any(endpoint.startswith("inproc") for endpoint in given),
    }
    return {f"--kv-events-config {how}": is_so for how, is_so in found.items()}


def settings_of(args: argparse.Namespace) -> KvEvents | None:
    from vllm.distributed.kv_events import AllBlocksCleared, ZmqEventPublisher

    if not _is_on(config := args.kv_events_config):
        return None
    of = ZmqEventPublisher.offset_endpoint_port
    try:
        endpoints = [
            (of(config.endpoint, replica), of(config.replay_endpoint, replica))
            for replica in range(args.data_parallel_size)
        ]
    except ValueError as error:
        raise ShadowError(f"--kv-events-config: {error}") from None
    cleared = msgspec.to_builtins(AllBlocksCleared())
    return KvEvents(endpoints, config.topic, config.hwm, config.buffer_steps, cleared)


def leave_to_relay(_original: Original, _zmq: Any) -> None:
    pass


def publish(_original: Original, _zmq: Any, batch: Any) -> None:
    if _publisher is not None:
        _publisher.publish(batch)


def _key(block_hash: int | bytes, group: int | None) -> bytes:
    """The end of the key by which vLLM's pool knows the block."""
    end = block_hash.to_bytes(_NUMBER) if isinstance(block_hash, int) else block_hash[-_NUMBER:]
    return end + (group or 0).to_bytes(KEY_BYTES - _NUMBER)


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
        from vllm.distributed.kv_events import BlockRemoved, BlockStored

        changes: list[tuple[bytes, bytes | None]] = []
        for event in batch.events:
            if isinstance(event, BlockStored):
                where = {"medium": event.medium, "group_idx": event.group_idx}
                for stored in event.block_hashes:
                    removal = msgspec.msgpack.encode(BlockRemoved([stored], **where))
                    changes.append((_key(stored, event.group_idx), removal))
            elif isinstance(event, BlockRemoved):
                changes += [(_key(gone, event.group_idx), None) for gone in event.block_hashes]
            else:
                changes.append((b"", None))
        batch.data_parallel_rank = self._replica
        self._announcer.tell(Batch(msgspec.msgpack.encode(batch), changes))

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
