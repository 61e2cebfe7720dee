"""What the plugins make of an engine's options and variables, with no engine."""

import json
import sys
from argparse import Namespace

import pytest

from shadow_plugins.sglang import command as sglang
from shadow_plugins.sglang import server as sglang_server
from shadow_plugins.sglang import versions as sglang_versions
from shadow_plugins.vllm import command as vllm

PREFILL = {"disaggregation_mode": "prefill", "disaggregation_transfer_backend": "mooncake"}


class Given(Namespace):
    """Options that were left out are None, unless the engine has another default."""

    pp_size = 1
    disaggregation_mode = "null"

    def __getattr__(self, name):
        return None


@pytest.mark.parametrize(
    ("command", "options", "variables", "said"),
    [
        (sglang, {}, {"SGLANG_GRPC_PORT": "50051"}, "SGLANG_GRPC_PORT"),
        (sglang, {}, {"SGLANG_RUST_SERVER": "yes"}, "SGLANG_RUST_SERVER"),
        (sglang, {"enable_paged_experts": True}, {}, "--enable-paged-experts"),
        (sglang, {"gated_launch_port": 9}, {}, "--gated-launch-port"),
        (sglang, {"decoupled_spec_role": "drafter"}, {}, "--decoupled-spec-role drafter"),
        (sglang, {"decoupled_spec_role": "null"}, {"SGLANG_RUST_SERVER": "0"}, None),
        (sglang, PREFILL | {"disaggregation_transfer_backend": "nixl"}, {}, None),
        (sglang, PREFILL, {}, "--disaggregation-transfer-backend mooncake in disaggregation"),
        (vllm, {}, {"VLLM_DP_SIZE": "2"}, "VLLM_DP_SIZE above 1"),
        (vllm, {}, {"VLLM_DP_SIZE": "1"}, None),
    ],
)
def test_what_is_refused(monkeypatch, command, options, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    refused = [name for name, used in command.unsupported(Given(**options)).items() if used]
    assert refused == [said] * bool(said)


def test_sglangs_newer_ways_to_update_weights_are_refused():
    routes = {f"/{step}_weight_update" for step in ("begin", "end", "plugin")}
    assert routes <= {*sglang_server.ROUTES.refused}


@pytest.mark.parametrize(
    ("words", "config", "parsed", "seconds"),
    [
        ([], "# shutdown-timeout: 0", 0, None),
        (["--shutdown-timeout", "300"], "", 300, 300),
        (["--shutdown_timeout=0"], "", 0, 0),
        ([], "port: 1\r\nshutdown-timeout: 0", 0, 0),
    ],
)
def test_vllms_time_to_drain(monkeypatch, tmp_path, words, config, parsed, seconds):
    (tmp_path / "c.yaml").write_text(config)
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", f"--config={tmp_path}/c.yaml", *words])
    assert vllm.drain_timeout(Given(shutdown_timeout=parsed)) == seconds


@pytest.mark.parametrize(
    ("formatter", "is_json"),
    [
        ({"class": "pythonjsonlogger.jsonlogger.JsonFormatter"}, True),
        ({"format": '{"message": "%(message)s"}'}, True),
        ({"format": "{message} in json", "style": "{"}, False),
    ],
)
def test_the_gateway_is_told_how_the_engine_serves(monkeypatch, tmp_path, formatter, is_json):
    (tmp_path / "log.json").write_text(json.dumps({"formatters": {"one": formatter}}))
    for engine in ("VLLM", "SGLANG"):
        monkeypatch.setenv(f"{engine}_LOGGING_CONFIG_PATH", str(tmp_path / "log.json"))
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "600")
    monkeypatch.setenv("SGLANG_TIMEOUT_KEEP_ALIVE", "70")
    listen = vllm.listen_of(Given(ssl_cert_reqs=0, root_path="/llm"))
    assert (listen.keep_alive, listen.root_path, listen.json_logs) == (600, "/llm", is_json)
    listen = sglang.listen_of(Given(fastapi_root_path="/llm"))
    assert (listen.keep_alive, listen.root_path, listen.json_logs) == (70, "", is_json)


def test_vllms_own_json_formatter_is_noticed():
    given = Given(ssl_cert_reqs=0, logging_config=Given(formatter="json"))
    assert vllm.listen_of(given).json_logs


def test_sglangs_own_choice_of_device_is_read():
    raw = Namespace(device=None, resolved_dict=lambda: {"device": "cuda"})
    for options in (raw, Namespace(device="cuda")):
        assert sglang_versions.resolved(options, ["device"]) == {"device": "cuda"}
