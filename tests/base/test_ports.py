import socket

import pytest

from shadow_core.base import ports
from shadow_core.base.errors import ShadowError


def test_no_port_is_given_that_is_open_or_claimed(monkeypatch):
    first = ports.claim(4)
    ports._claims.pop().close()
    monkeypatch.setattr(ports, "RANGE", range(first, first + 4))
    with socket.create_server(("127.0.0.1", first + 1)):
        assert ports.claim(2) == first + 2
        assert ports.claim() == first
        with pytest.raises(ShadowError, match="too few ports are free"):
            ports.claim()
