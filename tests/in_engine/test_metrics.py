"""An engine's metrics, in processes that use Prometheus's own client."""

import ast
import os
import subprocess
import sys

import pytest

from tests.harness import ROOT

ENGINE = """
import sys
from shadow_core.in_engine import hooks, metrics
hooks.Hooks("shadow-engine", [], [metrics.HOOK]).install()
metrics.keep_apart()
import prometheus_client as client, prometheus_client.multiprocess
requests = client.Counter("requests", "", ["route"]).labels("/")
waits = client.Histogram("waits", "", buckets=[1])
client.Gauge("blocks", "", multiprocess_mode="sum").set(7)
requests.inc(6), waits.observe(0.5)
metrics.forget()
requests.inc()
registry = client.REGISTRY
if sys.argv[1:]:
    client.multiprocess.MultiProcessCollector(registry := client.CollectorRegistry())
names = "requests_total", "waits_count", "waits_sum", "blocks"
print({s.name: s.value for m in registry.collect() for s in m.samples if s.name in names})
sys.stdout.flush(), sys.stdin.read()
"""


@pytest.mark.parametrize("through_a_folder", [False, True])
def test_each_engine_counts_only_its_own_clients(tmp_path, through_a_folder):
    def start():
        env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)} if through_a_folder else None
        command = [sys.executable, "-c", ENGINE, *["folder"] * through_a_folder]
        engine = subprocess.Popen(command, stdin=-1, stdout=-1, cwd=ROOT, env=env, text=True)
        figures = {"requests_total": 1, "waits_count": 0, "waits_sum": 0, "blocks": 7}
        assert ast.literal_eval(engine.stdout.readline()) == figures
        return engine

    with start():
        with start():
            pass
        with start():  # which clears the dead engine's folder, and not the living one's
            assert len(os.listdir(tmp_path)) == 2 * through_a_folder
