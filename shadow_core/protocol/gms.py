"""Between an engine and GMS. A connection opens one named set of pages, to write or to read."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from shadow_core.base.folder import Folder
from shadow_core.protocol.records import R, Request

Facts = dict[str, Any]  # what a set's writer decided, which GMS keeps unread


def journal_name(lineage: str, replica: int) -> str:
    return f"journal-{lineage}-{replica}"


def held_lock(folder: Folder, device: str, name: str, edition: str | None) -> Path:
    """Engines share this lock while they hold a set's pages, which a new GMS must wait for."""
    return folder.path / f"gms-{device}.{name}.{edition or ''}.held"


class GmsRequest(Request[R]):
    pass


class Forerunner(Struct):
    """Another edition's set of the same name."""

    fingerprint: dict[str, Any]
    facts: Facts
    pages: dict[str, int]  # their sizes


class Opened(Struct):
    generation: str  # differs each time that the set is written anew
    facts: Facts | None  # None for the writer
    forerunner: Forerunner | None = None  # for the writer


class Open(GmsRequest[Opened]):
    device: str
    set: str
    fingerprint: dict[str, Any]  # the model and options, which all clients must share
    generation: str | None = None  # given by an engine that hands pages back to a new GMS
    edition: str | None = None  # None for a set that editions may have in common


class Allocate(GmsRequest[None]):
    """The reply carries the page's descriptor."""

    page: str
    size: int
    host: bool = False


class Borrow(GmsRequest[None]):
    """Put the forerunner's page in this set too. The reply carries its descriptor."""

    page: str


class Free(GmsRequest[None]):
    page: str


class Restore(GmsRequest[None]):
    """Carries a descriptor for each page."""

    pages: dict[str, int]


class Commit(GmsRequest[None]):
    facts: Facts


class Fetch(GmsRequest[dict[str, int]]):
    """The next pages' sizes, with their descriptors."""

    start: int


class Retain(GmsRequest[None]):
    """From the active engine's keeper: from now on, other sets last only while they are in use."""

    edition: str
    common: list[str]  # the sets of no edition that it uses


class GmsStatus(Struct):
    pid: int
    device: str
    bytes: int


class GetGmsStatus(GmsRequest[GmsStatus]):
    pass
