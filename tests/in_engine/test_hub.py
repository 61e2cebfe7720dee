"""Downloads by the hub's own client, from a server of the test's."""

import http.server
import threading

import huggingface_hub
import pytest

from shadow_core.base.errors import TransientError
from shadow_core.in_engine import hub
from tests.harness import free_port


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(self.server.status)


def load(port):
    """As engines do, which put an error of their own in place of the client's."""
    with hub.downloads():
        try:
            huggingface_hub.HfApi(f"http://127.0.0.1:{port}").model_info("tests/tiny")
        except Exception:
            raise ValueError("not a valid model") from None


@pytest.mark.parametrize(
    ("status", "raised"),
    [(503, TransientError), (429, TransientError), (404, ValueError), (401, ValueError)],
)
def test_only_what_may_pass_is_transient(monkeypatch, status, raised):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.status = status
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(raised):
            load(server.server_port)


def test_a_hub_that_cannot_be_reached_is_transient(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with pytest.raises(TransientError, match="a download failed"):
        load(free_port())


def test_another_connections_failure_is_no_download():
    with pytest.raises(ConnectionError), hub.downloads():
        raise ConnectionError
