"""SGLang's prefill and decode workers with the real NIXL, through kills on either side."""

import itertools
from contextlib import contextmanager

import pytest

from shadow_plugins.sglang.transfers import ALONE
from tests.harness import ROOT, Stream, free_port, program, request, wait_for
from tests.plugins import families, setups
from tests.plugins.clients import CONTINUED, cached_tokens
from tests.plugins.test_sglang_layouts import PAGE, logprobs, prompt_of
from tests.router import Router

pytestmark = [pytest.mark.engine, pytest.mark.extended]

ENV = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
ENV["SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX"] = "0"  # it needs a CUDA event
PLUGINS = [ROOT / ".venvs" / "nixl" / "site", "sglang_cpu"]
KEEPING = "--disaggregation-decode-enable-radix-cache"
rooms = itertools.count(1)


def command(venv, role, *flags, model=setups.CHAT_MODEL):
    program("nixl", "python")
    apart = "--disaggregation-mode", role, "--disaggregation-transfer-backend", "nixl"
    return [*setups.sglang(model, venv), *apart, "--page-size", PAGE, "--enable-metrics", *flags]


class Pair:
    """It sends a request to each worker, as a router does."""

    def __init__(self, prefill, port, decode):
        self.prefill, self.port, self.decode = prefill, port, decode

    def body(self, length, **fields):
        body = {"prompt": prompt_of(length), "max_tokens": 40, "temperature": 0, "logprobs": 1}
        body |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
        body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.port}
        return body | {"bootstrap_room": next(rooms)} | fields

    def send(self, body):
        return [Stream(self.prefill.url, body), Stream(self.decode.url, body)]

    def computed(self):
        """The prompts that the decode engines have computed themselves."""
        return self.decode.log.count("Prefill batch")

    def transferred(self, length, **fields):
        before, streams = self.computed(), self.send(self.body(length, **fields))
        assert answer(*streams) and self.computed() == before
        return streams

    @contextmanager
    def in_mid_transfer(self, body):
        (hold := self.prefill.brakes / "hold").touch()
        streams = self.send(body)
        wait_for(hold.read_text, "the transfer to begin")
        yield streams
        hold.unlink()


def answer(prefilled, decoded):
    """A router fails the request unless both succeed."""
    assert prefilled.finished(60).done and prefilled.status == 200 and prefilled.error is None
    return decoded.finished(60).text(), logprobs(decoded)


def near(text, values):
    return text, pytest.approx(values, abs=1e-3)


def hits(stream):
    return cached_tokens(stream.events[-1])


def holds_nothing(worker):
    """SGLang refuses to flush while a request has pages, and ends if it has lost count of one."""
    return request(f"{worker.url}/flush_cache", b"").status == 200


def waiting_at(worker, body):
    """A stream whose other half has not been sent."""
    stream = Stream(worker.url, body)
    wait_for(lambda: not holds_nothing(worker), "the request to arrive")
    return stream


def pair_of(serve, venv, *decode_flags, model=setups.CHAT_MODEL):
    port, ranks = free_port(), setups.sglang_ranks(decode_flags)
    prefill = command(venv, "prefill", "--disaggregation-bootstrap-port", port, model=model)
    decode = command(venv, "decode", *decode_flags, model=model)
    prefill = serve(*prefill, env=ENV, plugins=PLUGINS)
    return Pair(prefill, port, serve(*decode, env=ENV | ranks, plugins=PLUGINS))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_either_engine_is_killed_around_a_transfer(serve, spawn, venv):
    pair = pair_of(serve, venv, KEEPING)
    prefill, decode = pair.prefill, pair.decode
    assert prefill.armed() and decode.armed()
    lengths = range(100, 108)
    wholes = [near(*answer(*pair.transferred(n, cache_salt="whole"))) for n in lengths]

    for victim, first in ((prefill, 0), (decode, 4)):
        after, during, only_prefill, only_decode = (pair.body(n) for n in lengths[first:][:4])
        wait_for(lambda: holds_nothing(prefill) and holds_nothing(decode))
        before = waiting_at(prefill, only_prefill), waiting_at(decode, only_decode)
        with decode.slowed():
            done = pair.send(after)
            done[0].finished(), done[1].after(2)
            with pair.in_mid_transfer(during) as held:
                victim.kill()
        streams = [done, held, [before[0], Stream(decode.url, only_prefill)]]
        streams.append([Stream(prefill.url, only_decode), before[1]])
        assert [answer(*each) for each in streams] == wholes[first:][:4]
        assert victim.last_failover()["cache"] == "kept"
        assert [hits(pair.transferred(n)[0]) for n in lengths[first:][:4]] == [6 * PAGE] * 4
    assert decode.metrics()[CONTINUED] == 1 and "#cached-token: 96" in decode.log
    wait_for(lambda: holds_nothing(prefill) and holds_nothing(decode), "no pinned page", 90)
    assert prefill.status()["failovers"] == decode.status()["failovers"] == 1

    router, computed = Router(spawn, "sglang"), pair.computed()
    router.start("--pd-disaggregation", "--prefill", prefill.url, pair.port, "--decode", decode.url)
    router.lists(prefill.url, decode.url)
    body = {"model": setups.CHAT_MODEL, "prompt": "Once upon a time " * 20, "temperature": 0}
    body["max_tokens"] = 40
    whole = Stream(router.url, body).finished().text()
    assert whole and pair.computed() == computed
    prefill.armed()
    (hold := prefill.brakes / "hold").touch()
    cut = Stream(router.url, body)
    wait_for(hold.read_text, "the transfer to begin")
    prefill.kill()
    assert cut.finished(60).text() == whole


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("venv", ["sglang"])
def test_a_decode_engine_on_two_ranks_with_no_cache_and_a_stock_one(serve, tmp_path, venv):
    model = families.written("experts")
    pair = pair_of(serve, venv, "--tp-size", 2, model=model)
    path = [setups.ENV["PYTHONPATH"], PLUGINS[0], ROOT / "tests" / "plugins" / PLUGINS[1]]
    env = ENV | {"PYTHONPATH": ":".join(map(str, path)), "BRAKES": str(tmp_path)}
    stock = setups.Stock(command(venv, "decode", model=model), tmp_path, env)
    try:
        assert pair.prefill.armed() and pair.decode.armed()
        other = Pair(pair.prefill, pair.port, stock.up())
        wholes = [near(*answer(*other.transferred(n, cache_salt="whole"))) for n in (100, 101)]
        assert answer(*pair.transferred(100)) == wholes[0]

        unstreamed = pair.body(101, stream=False, stream_options=None)
        with pair.in_mid_transfer(unstreamed) as streams:
            pair.prefill.kill()
        assert [stream.finished(60).status for stream in streams] == [200, 200]
        assert streams[1].text() == wholes[1][0]
        wait_for(lambda: "Lost connection with prefill" in stock.log, "the stock engine to notice")
        assert answer(*other.transferred(101)) == wholes[1]

        with pair.decode.slowed():
            cut = pair.send(pair.body(100))
            cut[1].after(4)
            pair.decode.kill()
        assert answer(*cut) == wholes[0] and pair.decode.metrics()[CONTINUED] == 1
        assert pair.decode.last_failover()["cache"] == "cold" and KEEPING in pair.decode.log
        assert answer(*pair.transferred(101)) == wholes[1]
    finally:
        stock.stop()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_a_full_decode_engine_mixes_its_own_prompts_with_transferred_ones(serve, venv):
    flags = "--max-total-tokens", 2560, "--chunked-prefill-size", 128
    pair = pair_of(serve, venv, KEEPING, *flags, "--num-reserved-decode-tokens", 16)
    assert pair.prefill.armed() and pair.decode.armed()
    kinds = [(150 + 50 * n, {"regex": "[a-z ]{300}"} if n % 3 == 0 else {}) for n in range(9)]

    def send_all(**more):
        return [pair.send(pair.body(length, **fields, **more)) for length, fields in kinds]

    wholes = [near(*answer(*streams)) for streams in send_all(cache_salt="whole")]
    with pair.decode.slowed():  # these would take the room that its later chunks need
        computed, alone = pair.computed(), {"bootstrap_host": ALONE[0], "bootstrap_port": ALONE[1]}
        own = Stream(pair.decode.url, pair.body(980, max_tokens=1, **alone))
        wait_for(lambda: pair.computed() > computed, "its first chunk")
        meanwhile = send_all(cache_salt="meanwhile")
        assert own.finished(60).text() and pair.decode.status()["failovers"] == 0
    assert [answer(*streams) for streams in meanwhile] == wholes
    for victim in (pair.decode, pair.prefill):
        with pair.decode.slowed():
            before = send_all(cache_salt=f"before {victim.url}")
            wait_for(lambda streams=before: any(len(each[1].events) > 4 for each in streams))
            victim.kill()
        after = send_all(cache_salt=f"after {victim.url}")
        assert [answer(*streams) for streams in before + after] == wholes * 2
    wait_for(
        lambda: holds_nothing(pair.prefill) and holds_nothing(pair.decode), "no pinned page", 90
    )
    assert pair.prefill.status()["failovers"] == pair.decode.status()["failovers"] == 1
