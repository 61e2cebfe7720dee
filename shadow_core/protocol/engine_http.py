"""HTTP to an engine's private socket."""

import aiohttp

from shadow_core.base.folder import Folder

BASE = "http://localhost"


def session(folder: Folder, engine: str, api_key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Below the engines' own keep-alive, so that we never send on a connection that closes.
        connector=aiohttp.UnixConnector(folder.http_socket(engine), limit=0, keepalive_timeout=2),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept", "Accept-Encoding", "User-Agent"],
    )
