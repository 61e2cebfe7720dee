"""What, besides its tokens, tells one request's prefixes from another's."""

import hashlib
from array import array
from typing import Any

from shadow_core.journal.rows import Units
from shadow_plugins.sglang import versions

shows_keys = False  # 1.0's KV events name a prefix's salt and adapter, so those must stay


def give_key(request: Any) -> None:
    """Fold it all into a new request's `extra_key`, as the 128 bits that the journal has for it."""
    if versions.attends_ahead(request):
        return  # its KV depends on later tokens too, and it has a key of SGLang's making
    versions.key_media_by_tokens(request)
    parts, key = (request.extra_key, versions.salt_of(request)), 0
    if parts != (None, None):
        if shows_keys:
            return
        key = int(hashlib.sha256(ascii(parts).encode()).hexdigest()[:32], 16)
    request.extra_key, request.cache_salt = _extra_key(key), None
    if request.input_embeds is None and request.positional_embed_overrides is None:
        request.shadow_key = key


def key_of(request: Any) -> int | None:
    """None if its prefixes are not kept."""
    return None if request.skip_radix_cache_insert else vars(request).get("shadow_key")


def radix_key(key: int, tokens: Units, is_bigram: bool) -> Any:
    from sglang.srt.mem_cache.radix_cache import RadixKey

    return RadixKey(array("q", tokens.tobytes()), _extra_key(key), is_bigram)


def _extra_key(key: int) -> str | None:
    return f"{key:032x}" if key else None
