"""The gateway as plain HTTP: what goes in comes out."""

import asyncio
import http.client
import json
import shutil
import signal
import socket
import ssl
import subprocess

import aiohttp
import pytest

from tests.harness import CLI, Stream, free_port, request, wait_for
from tests.standin.model import expected


def test_a_request_reaches_the_engine_as_it_was_sent(worker):
    headers = {"X-Own": "caf\xc3\xa9", "X-Shadow-Notes": "5", "X-Shadow-Client": "http 1.2.3.4 5"}
    body = bytes(range(256)) * 4096
    response = request(f"{worker.url}/echo/a%2Fb//c?q=%20&q=%25", body, headers, "PUT")
    seen = json.load(response)
    assert response.status == 201
    assert (seen["target"], seen["query"]) == ("/echo/a%2Fb//c", "q=%20&q=%25")
    assert seen["body"].encode("latin-1") == body
    assert seen["client"] == "127.0.0.1"
    assert dict(seen["headers"])["x-own"] == headers["X-Own"]
    assert dict(seen["headers"])["host"] == f"127.0.0.1:{worker.port}"
    assert not [name for name, _ in seen["headers"] if "shadow" in name]
    assert request(f"{worker.url}/nothing").status == 404

    connection = http.client.HTTPConnection("127.0.0.1", worker.port)
    connection.request("PUT", "/echo/", iter([b"in ", b"chunks"]), {"Expect": "100-continue"})
    assert json.load(connection.getresponse())["body"] == "in chunks"
    connection.request("HEAD", "/v1/models")
    assert int(connection.getresponse().headers["Content-Length"]) > 0

    with socket.create_connection(("127.0.0.1", worker.port)) as client:
        client.sendall(b"PUT /echo/ HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999999\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 413")
    with socket.create_connection(("127.0.0.1", worker.port)) as client:
        client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert b" 400 " in client.recv(100)
    assert worker.stop(signal.SIGTERM) == 0 and "Traceback" not in worker.log


def test_before_the_first_engine_the_answer_is_503(spawn, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}/health"
    spawn(*CLI, "gateway", "--dir", tmp_path / "w", "--host", "127.0.0.1", "--port", port)
    wait_for(lambda: (tmp_path / "w" / "gateway.sock").exists())
    response = request(url)
    assert response.status == 503 and b"starting" in response.read()


@pytest.mark.slow
def test_a_websocket_is_relayed_and_closed_by_a_takeover(worker):
    async def talk():
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{worker.url}/socket") as ws:
            await ws.send_str("hello")
            assert await ws.receive_str() == "HELLO"
            await asyncio.to_thread(worker.kill)
            return (await ws.receive(10)).data

    assert asyncio.run(talk()) == aiohttp.WSCloseCode.SERVICE_RESTART


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls_ends_at_the_gateway(standin, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -days 1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    worker = standin("--ssl-certfile", cert, "--ssl-keyfile", key)
    worker.wait_for_role("active")
    context = ssl.create_default_context(cafile=cert)
    connection = http.client.HTTPSConnection("localhost", worker.port, context=context)

    def get(route):
        connection.request("GET", route)
        return json.load(connection.getresponse())

    assert wait_for(lambda: get("/echo/").get("scheme")) == "https"

    def stream(tokens):
        body = json.dumps({"prompt": "s", "max_tokens": tokens, "stream": True})
        connection.request("POST", "/v1/completions", body)
        return connection.getresponse()

    events = stream(50).read().split(b"data: ")[1:-1]
    assert "".join(json.loads(e)["choices"][0]["text"] for e in events) == expected("s", 50)
    assert stream(10**6).readline()
    connection.close()
    wait_for(lambda: get("/state")["running"] == 0, "the stream to end with its client")
    assert "Traceback" not in worker.log


def raw(worker, data):
    """All that comes back until the connection closes."""
    with socket.create_connection(("127.0.0.1", worker.port), timeout=20) as client:
        client.sendall(data)
        return client.makefile("rb").read()


@pytest.mark.slow
def test_unusual_requests_are_treated_as_the_engine_treats_them(worker):
    def echo(*lines):
        head, _, body = raw(
            worker, b"\r\n".join([b"GET /echo/ HTTP/1.0", *lines, b"", b""])
        ).partition(b"\r\n\r\n")
        assert b" 201 " in head[:20]
        return head, dict(json.loads(body)["headers"])

    assert b"x" * 60_000 in echo(b"X-Own: " + b"x" * 60_000)[0]
    head, seen = echo(b"X-Own: caf\xe9")
    assert seen["x-own"] == "caf\xe9" and b"caf\xe9" in head
    assert len(echo(*(b"X-%d: 1" % n for n in range(130)))[1]) == 130

    body = b'{"prompt": "s", "max_tokens": 5, "stream": true}'
    post = b"POST /v1/completions HTTP/1.%d\r\nHost: x\r\n%b\r\n\r\n%b"
    kept_alive = b"Connection: keep-alive\r\nContent-Length: %d" % len(body)
    assert b"data: [DONE]" in raw(worker, post % (0, kept_alive, body))
    assert b" 400 " in raw(worker, post % (1, b"Transfer-Encoding: chunked", b"zz\r\n"))[:20]


@pytest.mark.slow
def test_a_stream_of_another_kind_is_streamed_and_plainly_cut(worker):
    response = request(f"{worker.url}/lines", {"max_tokens": 10**6}, timeout=20)
    assert response.readline() == expected("other", 1)[2:].encode() + b"\n"
    worker.kill()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        response.read()


@pytest.mark.slow
def test_the_engines_root_path_and_keep_alive_hold(standin):
    worker = standin("--root-path", "/llm", "--keep-alive", 0.3)
    worker.armed()
    assert b" 200 " in raw(worker, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")  # and it is closed
    assert request(f"{worker.url}/llm/sleep", {}).status == 409
    assert b"shadow_engine_armed" in request(f"{worker.url}/llm/metrics").read()
    worker.json("/llm/load", {"name": "a"})
    stream = Stream(f"{worker.url}/llm", {"prompt": "s", "max_tokens": 200}).after(3)
    worker.kill()
    assert stream.finished().text() == expected("s", 200)
    assert worker.json("/state")["adapters"] == ["a"]
