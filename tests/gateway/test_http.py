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

from tests.harness import CLI, free_port, request, wait_for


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

    def echo():
        connection.request("GET", "/echo/")
        return json.load(connection.getresponse()).get("scheme")

    assert wait_for(echo) == "https"
