"""The errors that operators read, and the exit codes that tell a supervisor what happened."""

EXIT_DIED = 1
EXIT_REFUSED = 2


class ShadowError(Exception):
    """A failure whose message is complete for an operator, so it is shown with no traceback."""


class OutOfMemory(ShadowError):
    """The device has too little memory. The dead engine's may still be on its way back."""


def size_text(size: int) -> str:
    return f"{size} bytes ({size / 2**30:.2f} GiB)"
