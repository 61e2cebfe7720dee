"""A client cannot tell a worker from the stock engine: the same requests go to both."""

import http.client
import json
import re
import socket
from collections import Counter

import pytest

from tests.plugins import wire
from tests.plugins.kinds import assemble

pytestmark = pytest.mark.engine
# How a body is framed, and when it was sent, may differ.
PER_CONNECTION = {"connection", "content-length", "date", "keep-alive", "transfer-encoding"}
# These differ between two runs of one engine, or with what its cache holds.
PER_RUN = re.compile(
    r"(.*_)?(ids?|operationId|created|at|ts|time|latency|timestamp)$|.*cache.*|.*_details"
)
LASTING = {"input_ids", "output_ids", "prompt_token_ids", "token_ids"}
UVICORNS_REFUSAL = b"Invalid HTTP request received."


def steady(value):
    if isinstance(value, dict):
        return {k: steady(v) for k, v in value.items() if k in LASTING or not PER_RUN.fullmatch(k)}
    return [steady(item) for item in value] if isinstance(value, list) else value


def steady_header(name, value):
    """Starlette keeps a route's methods in a set, which each process orders in its own way."""
    return [name, sorted(value.split(", ")) if name == "allow" else value]


def is_same(ours, theirs):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return abs(ours - theirs) < 0.01
    return ours == theirs


def gist_of_stream(body):
    """An engine puts more tokens in one event when it is behind, so events are not counted."""
    lines = [line for line in body.decode().split("\n") if line]
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    others = list(dict.fromkeys(line for line in lines if not line.startswith("data: {")))
    chunks = [event for event in events if "choices" in event]
    rest = {event.get("type"): event for event in events if "choices" not in event}
    rest = [event for kind, event in rest.items() if "delta" not in (kind or "")]
    for event in rest:
        event.pop("sequence_number", None)
    fields = sorted({key for event in events for key in event})
    return {"answer": assemble(chunks), "rest": steady(rest), "fields": fields, "others": others}


def exchange(server, request):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(bytes(request))
        response = http.client.HTTPResponse(connection, method=request.method)
        try:
            response.begin()
            body = response.read()
        except (OSError, http.client.HTTPException) as error:
            return {"status": type(error).__name__}
    headers = [steady_header(name.lower(), value) for name, value in response.getheaders()]
    headers = sorted(header for header in headers if header[0] not in PER_CONNECTION)
    kind = response.getheader("Content-Type", "")
    if request.method == "HEAD":
        body = response.getheader("Content-Length")
    elif kind.startswith("text/event-stream"):
        body = gist_of_stream(body)
    elif kind.startswith("application/json") and body:
        body = steady(json.loads(body))
    return {"status": response.status, "headers": headers, "body": body}


def test_seeded_requests_get_the_stock_engines_responses(engine, shared, stock):
    differences, statuses, failovers = [], Counter(), shared.status()["failovers"]
    for request in wire.requests(engine):
        theirs, ours = exchange(stock, request), exchange(shared, request)
        statuses[theirs["status"]] += 1
        # What is not HTTP at all is refused by the gateway, in its own words.
        parts = ["status"] if theirs.get("body") == UVICORNS_REFUSAL else theirs
        if part := next((p for p in parts if not is_same(ours.get(p), theirs[p])), None):
            both = f"stock {part}: {theirs[part]!r:.1500}\n  our {part}: {ours[part]!r:.1500}"
            differences.append(f"{request}\n  {both}")
    if differences:
        pytest.fail("\n".join(differences))
    assert statuses.keys() >= {200, 307, 400, 401, 404, 405} and statuses[200] > 100, statuses
    assert shared.status()["failovers"] == failovers
