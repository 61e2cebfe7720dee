"""`--kv-events-config`: SGLang's publisher keeps its settings, and the relay has its sockets."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import KvEvents
from shadow_core.in_engine import event_settings
from shadow_core.in_engine.announcer import Announcer, batch_of
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.protocol.kv_events import KEY_BYTES, Batch, Holdings, split_keys
from shadow_plugins.sglang import versions

PAGES_IN_A_BATCH = 1000

_publisher: "Publisher | None" = None


def _config(text: str | None) -> Any:
    """None if nothing is to be published."""
    from sglang.srt.disaggregation.kv_events import KVEventsConfig

    try:
        config = text and KVEventsConfig.from_cli(text)
    except ValueError as error:
        raise ShadowError(f"--kv-events-config: {' '.join(str(error).split())}") from None
    return config if config and config.publisher != "null" else None


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    config = args.kv_events_config and _config(args.kv_events_config)
    return event_settings.unsupported(config) if config else {}


def settings_of(args: argparse.Namespace) -> KvEvents | None:
    from sglang.srt.disaggregation import kv_events

    if (config := _config(args.kv_events_config)) is None:
        return None
    if (binds := getattr(config, "bind", None)) is None:
        binds = event_settings.is_everywhere(config.endpoint) or "0.0.0.0" in config.endpoint
    return event_settings.of(config, kv_events, versions.replicas_in(args), binds, False)


def leave_to_relay(_original: Original, _zmq: Any) -> None:
    pass


def publish(_original: Original, _zmq: Any, batch: Any) -> None:
    if _publisher is not None:
        _publisher.publish(batch)


def _key(_event: Any, page: int) -> bytes:
    return page.to_bytes(KEY_BYTES, signed=True)


def _removal(event: Any, page: int) -> Any:
    from sglang.srt.disaggregation.kv_events import BlockRemoved

    return BlockRemoved(block_hashes=[page], medium=event.medium)


class Publisher:
    """On a replica's leader. A parked tree makes events too, which say what it holds.

    That is more than was announced, since SGLang announces an answer only once it has ended.
    """

    def __init__(self, link: KeeperLink, scheduler: Any, replica: int) -> None:
        global _publisher
        self._tree, self._replica = scheduler.tree_cache, replica
        config = _config(versions.events_option(scheduler))
        self._announcer = Announcer(link.folder, replica, config.max_queue_size) if config else None
        self._planted: dict[int, tuple[Any, int]] = {}  # each page's event, and its place there
        self._unread: list[Any] = []
        self._held_back: list[Any] | None = None  # from a takeover until the old engine is gone
        if self._announcer:
            link.before_parking(self._tree.take_events)  # those of our own requests
            link.before_parking(self._announcer.begin)
            _publisher = self

    def followed(self) -> None:
        """The events of one round are read in the next, since the last is part of the pause."""
        if self._announcer:
            self._read()
            self._unread = self._tree.take_events()

    def _read(self) -> None:
        for event in self._unread:
            if (kind := type(event).__name__) == "BlockStored":
                self._planted |= {page: (event, n) for n, page in enumerate(event.block_hashes)}
            elif kind == "BlockRemoved":
                for page in event.block_hashes:
                    self._planted.pop(page, None)
        self._unread = []

    def adopted(self) -> None:
        self._held_back = [] if self._announcer else None

    def forget(self) -> None:
        self._planted, self._unread, self._held_back = {}, [], None

    def released(self) -> None:
        if self._announcer is None or self._held_back is None:
            return
        self._read()
        planted, held_back = self._planted, self._held_back
        self.forget()
        keys = b"".join([_key(None, page) for page in planted])
        self._announcer.reconcile(keys, lambda unknown: self._describe(planted, unknown))
        self._announcer.tell(Holdings(b"", are_offloaded=True))  # each is announced as it returns
        for batch in held_back:
            self.publish(batch)

    def _describe(self, planted: dict[int, tuple[Any, int]], keys: bytes) -> Iterator[Batch]:
        from sglang.srt.disaggregation.kv_events import KVEventBatch

        pages = [int.from_bytes(key, signed=True) for key in split_keys(keys)]
        for start in range(0, len(pages), PAGES_IN_A_BATCH):
            events = [_one_page(*planted[page]) for page in pages[start:][:PAGES_IN_A_BATCH]]
            yield batch_of(KVEventBatch(time.time(), events, self._replica), _key, _removal)

    def publish(self, batch: Any) -> None:
        if self._held_back is not None:
            self._held_back.append(batch)
        elif self._announcer:
            batch.attn_dp_rank = self._replica
            self._announcer.tell(batch_of(batch, _key, _removal))

    def catch_up(self) -> None:
        if self._announcer:
            self._announcer.catch_up()


def _one_page(event: Any, place: int) -> Any:
    size, parent = event.block_size, event.block_hashes[place - 1]
    return msgspec.structs.replace(
        event,
        block_hashes=[event.block_hashes[place]],
        parent_block_hash=parent if place else event.parent_block_hash,
        token_ids=event.token_ids[place * size : (place + 1) * size],
    )
