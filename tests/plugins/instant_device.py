"""For engines whose offloading expects a device, on the CPU."""


class Done:
    """A stream or an event of a device that does everything at once."""

    def __init__(self, *_, **__):
        pass

    wait = wait_stream = wait_event = record = synchronize = __init__

    def query(self):
        return True

    def elapsed_time(self, _):
        return 1.0
