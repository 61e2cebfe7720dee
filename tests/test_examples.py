"""The examples are valid, and agree with the product."""

import os
import re
import shutil
import signal
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.harness import CLI, ROOT, STANDIN, Stream, View, cli, free_port, wait_for
from tests.standin.model import expected

EXAMPLES = ROOT / "examples"


def manifests(name):
    return list(yaml.safe_load_all((EXAMPLES / "kubernetes" / f"{name}.yaml").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single-container", "joined-pod"])
def test_a_manifest_fits_the_kubernetes_schemas_and_the_pool(name):
    for manifest in manifests(name):
        assert kubernetes_validate.validate(manifest, "1.34", strict=True)
    pod, (pool,) = manifest["spec"]["template"], manifests("inference-pool")
    assert pool["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    ports = [port["containerPort"] for c in containers for port in c.get("ports", ())]
    assert [port["number"] for port in pool["spec"]["targetPorts"]] == ports


@pytest.mark.slow
def test_the_pods_commands_make_a_worker_that_rearms(spawn, tmp_path):
    pod = manifests("joined-pod")[1]["spec"]["template"]["spec"]
    view = View(tmp_path / "worker", free_port())
    here = {"/run/shadow/worker": [view.folder], "shadow-engine": CLI, "vllm": STANDIN}
    here |= {"serve": [], "Qwen/Qwen3-8B": [], "8000": [view.port, "--host", "127.0.0.1"]}

    def local(words):
        return [part for word in words for part in here.get(word, [word])]

    containers = pod["initContainers"] + pod["containers"]
    env = {"CUDA_VISIBLE_DEVICES": ""}
    running = [spawn(*local(c["command"] + c.get("args", [])), env=env) for c in containers]
    try:
        view.armed()
        stream = Stream(view.url, {"prompt": "s", "max_tokens": 100}).after(3)
        view.kill(lambda engine: engine["pid"])
        assert stream.finished().text() == expected("s", 100)
        view.armed()
        probes = [c[key] for c in containers for key in c if key.endswith("Probe")]
        for probe in probes:
            assert cli(*local(probe["exec"]["command"][1:])).returncode == 0
    finally:
        for process in reversed(running):
            process.stop(signal.SIGTERM)


@pytest.mark.slow
def test_the_alerts_use_metrics_that_exist(worker):
    (group,) = yaml.safe_load((EXAMPLES / "alerts.yaml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"shadow_\w+", rule["expr"])}
    assert len(used) == 5 and used <= {name.partition("{")[0] for name in worker.metrics()}


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "vllm-shadow.service"
    text = (EXAMPLES / unit.name).read_text()
    unit.write_text(text.replace("/opt/vllm/bin/vllm", os.path.realpath(CLI[0])))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


@pytest.mark.slow
def test_the_single_containers_liveness_check_finds_its_worker(spawn, tmp_path):
    (container,) = manifests("single-container")[0]["spec"]["template"]["spec"]["containers"]
    given = container["args"][container["args"].index("--shadow-dir") + 1]
    flags, check = (
        [tmp_path / "worker" if word == given else word for word in words[1:]]
        for words in (container["args"], container["livenessProbe"]["exec"]["command"])
    )
    spawn(*STANDIN, *flags)
    wait_for(lambda: cli(*check).returncode == 0)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")
def test_an_outage_alerts_for_as_long_as_it_lasts(tmp_path):
    series = {"active": "0x5 1x5 0x120", "has_served": "0x5 1x126"}
    case = {
        "interval": "1m",
        "input_series": [{"series": f"shadow_engine_{k}", "values": v} for k, v in series.items()],
        "promql_expr_test": [
            {
                "expr": 'count(ALERTS{alertname="ShadowEngineNotServing"}) or vector(0)',
                "eval_time": moment,
                "exp_samples": [{"labels": "{}", "value": alerts}],
            }
            for moment, alerts in [("4m", 0), ("15m", 1), ("120m", 1)]
        ],
    }
    plan = {"rule_files": [str(EXAMPLES / "alerts.yaml")], "tests": [case]}
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    subprocess.run(["promtool", "test", "rules", tmp_path / "plan.yaml"], check=True)
