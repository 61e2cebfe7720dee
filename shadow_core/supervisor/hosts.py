"""The head's side of its followers: who is there, and passing deputies on to their keepers."""

import asyncio
import hashlib
import ipaddress
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.peers import Peers
from shadow_core.monitoring import overview
from shadow_core.protocol import hosts
from shadow_core.protocol.gms import GmsStatus
from shadow_core.protocol.history import Ending
from shadow_core.protocol.peer_link import PeerLink
from shadow_core.protocol.records import Record, Reply
from shadow_core.protocol.transport import Channel

MAX_STRANGERS = 256  # connections that have yet to show the key; the oldest makes room


@dataclass
class _Follower:
    greeting: hosts.Enlist
    address: str
    link: PeerLink | None
    services: list[GmsStatus] = field(default_factory=list)


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


class Hosts:
    """With no peers it has no followers, and lacks none."""

    def __init__(
        self, folder: Folder, peers: Peers | None, patience: float, on_news: Callable[[], None]
    ) -> None:
        self._folder, self._peers, self._patience, self._on_news = folder, peers, patience, on_news
        self._life = secrets.token_hex(8)
        self._followers: dict[int, _Follower] = {}
        self._strangers: dict[PeerLink, None] = {}
        self._roll = hosts.Roll("", [], False)
        self._complaint = ""

    async def listen(self) -> None:
        """On all interfaces, as the engines do, since the address may be a proxy's."""
        if (peers := self._peers) is not None:
            address = peers.address if _is_loopback(peers.address) else None
            try:
                await asyncio.start_server(self._attend, address, peers.port)
            except OSError as error:
                raise ShadowError(f"cannot wait for hosts on port {peers.port}: {error}") from None
            log.info("waiting for the other hosts on port %d", peers.port)

    def _vacant(self) -> set[int]:
        if self._peers is None:
            return set()
        there = (f.greeting.share.places for f in self._followers.values() if f.link)
        return set(range(self._peers.share.total)).difference(self._peers.share.places, *there)

    @property
    def epoch(self) -> str | None:
        """None while a host is missing. It changes when one comes back without its pages."""
        lives = sorted(f.greeting.life for f in self._followers.values())
        digest = hashlib.sha256(repr((self._life, lives)).encode()).hexdigest()[:16]
        return None if self._vacant() else digest

    def statuses(self) -> list[hosts.HostStatus]:
        known = [
            hosts.HostStatus(host, f.address, f.link is not None, f.services if f.link else [])
            for host, f in self._followers.items()
        ]
        placed = (follower.greeting.share.places for follower in self._followers.values())
        known += [hosts.HostStatus(n, "", False, []) for n in self._vacant().difference(*placed)]
        return sorted(known, key=lambda status: status.host)

    def publish(self, roll: hosts.Roll) -> None:
        if roll != self._roll:
            self._roll = roll
            for follower in self._followers.values():
                if follower.link is not None:
                    follower.link.send(roll)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with PeerLink(reader, writer, self._patience) as link:
            try:
                await self._meet(link)
                kinds = hosts.Enlist, hosts.Attend, hosts.GetOverview
                greeting: Record = await link.next(*kinds)
                if isinstance(greeting, hosts.Enlist):
                    await self._enlist(link, greeting)
                elif isinstance(greeting, hosts.Attend) and greeting.epoch == self._roll.epoch:
                    await self._pass_on(link, greeting)
                elif isinstance(greeting, hosts.GetOverview):
                    link.send(Reply(await overview.gather(self._folder)))
            except (OSError, ShadowError) as error:
                if (complaint := f"dropped a peer at {link.address}: {error}") != self._complaint:
                    log.warning("%s", complaint)
                    self._complaint = complaint

    async def _meet(self, link: PeerLink) -> None:
        self._strangers[link] = None
        if len(self._strangers) > MAX_STRANGERS:
            self._strangers.pop(oldest := next(iter(self._strangers)))
            oldest.close()
        try:
            await link.meet(is_head=True)
        finally:
            self._strangers.pop(link, None)

    async def _enlist(self, link: PeerLink, greeting: hosts.Enlist) -> None:
        assert self._peers is not None
        share, total = greeting.share, self._peers.share.total
        if share.total != total or share.places & self._peers.share.places:
            reason = f"rank {share.first} of {share.total} is no follower's place among {total}"
            return link.send(hosts.Rejection(reason, is_final=True))
        if not share.places <= self._vacant():  # perhaps by its own last life, for a little longer
            return link.send(hosts.Rejection(f"another host has rank {share.first}", False))
        for host, other in list(self._followers.items()):
            if other.greeting.share.places & share.places:
                del self._followers[host]
        follower = self._followers[share.first] = _Follower(greeting, link.address, link)
        log.info("host %d has joined, from %s", share.first, link.address)
        link.send(self._roll)
        try:
            self._on_news()
            while True:
                follower.services = (await link.next(hosts.Holding)).services
        except OSError as error:
            log.error("host %d is gone, so no engine can start: %s", share.first, error)
        finally:
            follower.link = None
            self._on_news()
        return None

    async def _pass_on(self, link: PeerLink, greeting: hosts.Attend) -> None:
        async def downwards(channel: Channel) -> None:
            with suppress(OSError, ShadowError), link:
                while True:
                    link.send((await channel.next(hosts.ToDeputy))[0])

        with Channel.connect(self._folder.keeper_socket(greeting.engine)) as channel:
            channel.send(greeting)
            passing = asyncio.create_task(downwards(channel))
            try:
                while True:
                    await channel.send_in_turn(await link.next(hosts.FromDeputy))
            except OSError as error:
                with suppress(OSError):
                    channel.send(hosts.Ended(Ending("killed", f"the connection was lost: {error}")))
            finally:
                passing.cancel()
                await asyncio.wait([passing])
