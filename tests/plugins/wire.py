"""Seeded HTTP requests, sound and unsound, as the bytes that a client would send."""

import json
import random
from dataclasses import dataclass, replace

from tests.plugins.kinds import COMMON, STORY, kinds, route, streamed
from tests.plugins.setups import CHAT_MODEL, KEY, ROOT_PATH

CHAT = {"model": CHAT_MODEL, "messages": [{"role": "user", "content": "Why?"}]}
SHORT = COMMON | {"prompt": STORY, "max_tokens": 4}
SAMPLING = {"temperature": 0, "max_new_tokens": 4}
# Each engine lacks some of these, which must look the same too. None means a GET.
ROUTES = {
    "/": None,
    "/docs": None,
    "/get_model_info": None,
    "/load": None,
    "/no/such/route": None,
    "/openapi.json": None,
    "/ping": None,
    "/v1/models": None,
    "/v1/responses/resp_0": None,
    "/version": None,
    "/detokenize": {"model": CHAT_MODEL, "tokens": [300, 400]},
    "/generate": {"text": STORY, "sampling_params": SAMPLING},
    "/invocations": COMMON | CHAT | {"max_tokens": 4},
    "/tokenize": {"model": CHAT_MODEL, "prompt": STORY},
    "/v1/chat/completions": COMMON | CHAT | {"max_tokens": 4},
    "/v1/completions": SHORT,
    "/v1/embeddings": {"model": CHAT_MODEL, "input": STORY},
    "/v1/messages": COMMON | CHAT | {"max_tokens": 4},
    "/v1/responses": {
        "model": CHAT_MODEL,
        "input": "Why?",
        "temperature": 0,
        "max_output_tokens": 16,
    },
}
METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE")
BAD_FIELDS = (
    {"max_tokens": -1},
    {"max_tokens": "many"},
    {"max_tokens": 10**6},
    {"temperature": -1},
    {"top_p": 7},
    {"n": 0},
    {"model": "another"},
    {"model": 7},
    {"stream": "perhaps"},
    {"stop": {"a": 1}},
    {"unheard_of": [None]},
    {"prompt": "", "messages": []},
    {"prompt": None, "messages": None},
    {"prompt": "word " * 2000, "messages": [{"role": "user", "content": "word " * 2000}]},
    {"response_format": {"type": "nonsense"}},
)
BAD_BODIES = (b"", b"{", b"[]", b"null", b'"text"', b"\xff\xfe{}", b'{"stream": true}', b"{} {}")
ODD_HEADERS = (
    {"Authorization": None},
    {"Authorization": "Bearer wrong"},
    {"Content-Type": None},
    {"Content-Type": "text/plain"},
    {"Content-Type": "Application/JSON; charset=utf-8"},
    {"Accept": "text/html", "Accept-Encoding": "gzip, br"},
    {"Connection": "close"},
    {"Expect": "100-continue"},
    {"Host": "models.example:8443"},
    {"Origin": "http://app.example"},
    {"Origin": "http://app.example", "Access-Control-Request-Method": "POST"},
    {"X-Empty": "", "Cookie": "a=1; b=2"},
    {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"},
    {"X-Request-Id": "request-7"},
    {f"X-Many-{n}": "1" for n in range(130)},
)
SPELLINGS = (ROOT_PATH + "{}", "{}/", "/{}", "{}?a=%20&a=%ff", "/v1/..{}", "{}%2F", "{};x")


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    body: bytes = b""
    headers: dict | None = None  # a value of None removes a usual header
    version: str = "1.1"
    chunks: bytes | None = None  # the body, already framed

    def __bytes__(self):
        headers = {"Host": "worker.example", "Authorization": f"Bearer {KEY}"}
        headers["Content-Type"] = "application/json"
        if self.chunks is None:
            headers["Content-Length"] = len(self.body)
        else:
            headers["Transfer-Encoding"] = "chunked"
        headers |= self.headers or {}
        lines = [f"{self.method} {self.target} HTTP/{self.version}"]
        lines += [f"{name}: {value}" for name, value in headers.items() if value is not None]
        return "\r\n".join([*lines, "", ""]).encode("latin-1") + (self.chunks or self.body)

    def __str__(self):
        line = f"{self.method} {self.target} HTTP/{self.version}"
        return f"{line} {self.headers!r:.120} {self.chunks or self.body!r:.200}"


def post(target, body, **more):
    return Request("POST", target, json.dumps(body).encode(), **more)


def in_chunks(request, size):
    parts = [request.body[n : n + size] for n in range(0, len(request.body), size)]
    framed = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*parts, b""])
    return replace(request, chunks=framed)


def _sound():
    for target, body in ROUTES.items():
        yield post(target, body) if body else Request("GET", target)
        if body:
            yield post(target, body | {"stream": True})


def _edges():
    stream = post("/v1/completions", streamed(SHORT))
    yield replace(stream, version="1.0")
    yield replace(stream, version="1.0", headers={"Connection": "keep-alive"})
    yield replace(stream, target=ROOT_PATH + stream.target)
    yield replace(stream, chunks=b"zz\r\n{}\r\n0\r\n\r\n")
    yield replace(stream, headers={"Content-Length": "-1"})
    yield Request("GET", "/v1/models", version="1.0", headers={"Host": None})
    yield Request("OPTIONS", "*")
    # An engine repeats these in its response, which shows what it received.
    preflight = {"Origin": "http://app.example", "Access-Control-Request-Method": "POST"}
    for asked in ("caf\xe9", "caf\xc3\xa9", "x" * 9000):
        headers = preflight | {"Access-Control-Request-Headers": asked}
        yield Request("OPTIONS", "/v1/completions", headers=headers)


def _varied(request, chance):
    if request.body and chance.random() < 0.3:
        spoilt = json.loads(request.body) | chance.choice(BAD_FIELDS)
        request = replace(request, body=json.dumps(spoilt).encode())
    elif request.body and chance.random() < 0.15:
        request = replace(request, body=chance.choice(BAD_BODIES))
    if chance.random() < 0.25:
        request = replace(request, method=chance.choice(METHODS))
    if chance.random() < 0.25:
        request = replace(request, target=chance.choice(SPELLINGS).format(request.target))
    if chance.random() < 0.5:
        request = replace(request, headers=chance.choice(ODD_HEADERS))
    if chance.random() < 0.15:
        return replace(request, version="1.0")
    return in_chunks(request, chance.randint(1, 99)) if chance.random() < 0.15 else request


def requests(engine, count=300, seed=0):
    """Each route and kind as it is meant to be used, then `count` variations."""
    chance, sound = random.Random(seed), list(_sound())
    generating = [request for request in sound if request.target.endswith("completions")]
    yield from sound
    yield from (post(route(body), streamed(body)) for body in kinds(engine).values())
    yield from _edges()
    for _ in range(count):
        yield _varied(chance.choice(chance.choice([sound, generating])), chance)
