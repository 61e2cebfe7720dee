"""The errors that operators and clients read, and the exit codes that a supervisor reads."""

import json

EXIT_DIED = 1
EXIT_REFUSED = 2


class ShadowError(Exception):
    """A failure whose message is complete for an operator, so it is shown with no traceback."""


class TransientError(ShadowError):
    """A failure that another start may not meet, such as a download that broke off."""


class OutOfMemory(ShadowError):
    """The device has too little memory. The dead engine's may still be on its way back."""


def error_body(status: int, message: str) -> bytes:
    error = {"message": message, "type": "shadow_engine_error", "param": None, "code": status}
    return json.dumps({"error": error}).encode()


def size_text(size: int) -> str:
    return f"{size} bytes ({size / 2**30:.2f} GiB)"
