"""The examples are valid, and agree with the product."""

import os
import re
import shutil
import signal
import subprocess

import kubernetes_validate
import pytest
import yaml

from shadow_core.base.peers import KEY_VARIABLE
from shadow_core.base.settings import DRAIN_TIMEOUT
from tests.harness import CLI, ROOT, STANDIN, Stream, View, answers, cli, free_port
from tests.standin.model import expected

EXAMPLES = ROOT / "examples"
STOP = 10  # seconds that a pod should have left after its drain


def manifests(name):
    return list(yaml.safe_load_all((EXAMPLES / "kubernetes" / f"{name}.yaml").read_text()))


def check_pod(pod, sleep=0):
    """`sleep` is that of a preStop hook which something else adds."""
    whole = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "qwen"}, "spec": pod}
    assert kubernetes_validate.validate(whole, "1.34", strict=True)
    for container in pod["containers"] + pod.get("initContainers", []):
        assert container["resources"]["requests"]["memory"]
        security = pod.get("securityContext", {}) | container["securityContext"]
        assert security["runAsNonRoot"] and security["runAsUser"]
        assert security["capabilities"] == {"drop": ["ALL"]}
        assert security["allowPrivilegeEscalation"] is False
        words = " ".join(container.get("command", []) + container.get("args", []))
        given = re.search(r"--shutdown-timeout[ =](\d+)", words)
        hook = re.search(r"\d+", str(container.get("lifecycle")))
        needed = (int(hook[0]) if hook else sleep) + (int(given[1]) if given else DRAIN_TIMEOUT)
        assert pod.get("terminationGracePeriodSeconds", 30) >= needed + STOP


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single-container", "joined-pod"])
def test_a_manifest_fits_the_kubernetes_schemas_and_the_pool(name):
    for manifest in manifests(name):
        assert kubernetes_validate.validate(manifest, "1.34", strict=True)
    pod, (pool,) = manifest["spec"]["template"], manifests("inference-pool")
    check_pod(pod["spec"])
    assert pool["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    ports = [port["containerPort"] for c in containers for port in c.get("ports", ())]
    assert [port["number"] for port in pool["spec"]["targetPorts"]] == ports


@pytest.mark.slow
def test_both_pods_of_the_leader_worker_set_fit_the_schemas_and_share_the_key():
    (group,) = manifests("leader-worker-set")
    templates = group["spec"]["leaderWorkerTemplate"]
    for name in ("leaderTemplate", "workerTemplate"):
        (container,) = (pod := templates[name]["spec"])["containers"]
        pod["containers"] = [{key: value for key, value in container.items() if value is not None}]
        check_pod(pod)
        assert KEY_VARIABLE in {variable["name"] for variable in container["env"]}
        assert ("--headless" in container["args"]) == (name == "workerTemplate")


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


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "vllm-shadow.service"
    text = (EXAMPLES / unit.name).read_text()
    unit.write_text(re.sub(r"/opt/vllm/bin/\S+", os.path.realpath(CLI[0]), text))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


@pytest.mark.slow
def test_the_single_container_passes_its_probes_with_no_privileges(spawn, tmp_path):
    (container,) = manifests("single-container")[0]["spec"]["template"]["spec"]["containers"]
    view = View(tmp_path / "worker", free_port())
    confined = ["setpriv", "--no-new-privs", *["--bounding-set=-all"] * (os.geteuid() == 0)]
    flags = [*container["args"][1:], "--port", view.port, "--shadow-dir", view.folder]
    spawn(*confined, *STANDIN, *flags)
    view.armed()
    stream = Stream(view.url, {"prompt": "s", "max_tokens": 100}).after(3)
    view.kill()
    for kind in ("startup", "readiness", "liveness"):
        assert answers(view.url + container[f"{kind}Probe"]["httpGet"]["path"])
    assert stream.finished().text() == expected("s", 100)


def test_kserves_pod_is_fit():
    (service,) = manifests("kserve")
    check_pod(service["spec"]["template"], sleep=15)


def test_llm_ds_patch_is_fit():
    (patch,) = manifests("llm-d/worker")
    check_pod(patch["spec"]["template"]["spec"], sleep=15)


def rendered(tool, *words):
    """The one pod that has a worker."""
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    made = filter(None, yaml.safe_load_all(subprocess.check_output([tool, *words])))
    (deployment,) = [manifest for manifest in made if "--shadow-engine" in str(manifest)]
    assert kubernetes_validate.validate(deployment, "1.34", strict=True)
    return deployment["spec"]["template"]["spec"]


def checkout(name):
    if not (path := os.environ.get(f"SHADOW_TEST_{name}")):
        pytest.skip(f"SHADOW_TEST_{name} names no checkout of that project")
    return os.path.abspath(path)


@pytest.mark.extended
def test_production_stacks_chart_takes_the_values():
    values = EXAMPLES / "kubernetes" / "production-stack.yaml"
    pod = rendered("helm", "template", "qwen", f"{checkout('PRODUCTION_STACK')}/helm", "-f", values)
    check_pod(pod)
    (container,) = pod["containers"]
    assert "--enable-prefix-caching" in container["command"]
    assert "--kv-transfer-config" not in container["command"]
    assert "/dev/shm" in [mount["mountPath"] for mount in container["volumeMounts"]]


@pytest.mark.extended
def test_llm_ds_guide_takes_the_component(tmp_path):
    guide = f"{checkout('LLM_D')}/guides/optimized-baseline/modelserver/gpu/vllm/base"
    overlay = {"resources": guide, "components": EXAMPLES / "kubernetes" / "llm-d"}
    overlay = {key: [os.path.relpath(path, tmp_path)] for key, path in overlay.items()}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    pod = rendered("kustomize", "build", tmp_path)
    check_pod(pod)
    (container,) = pod["containers"]
    assert container["image"] == "vllm-shadow" and container["args"][-1] == "--shadow-engine"
    assert container["resources"]["limits"]["nvidia.com/gpu"]
