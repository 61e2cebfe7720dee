"""One log format for every process of a worker."""

import logging
import sys

log = logging.getLogger("shadow_engine")


def configure(speaker: str) -> None:
    """Log to stderr. Engine processes pass no speaker: their keeper names each of their lines."""
    prefix = f"[{speaker}] " if speaker else ""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        logging.Formatter(
            prefix + "%(levelname)s %(asctime)s.%(msecs)03d shadow-engine: %(message)s",
            "%m-%d %H:%M:%S",
        )
    )
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
