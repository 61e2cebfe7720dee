"""The alerts, the runbook and the dashboard agree with each other and with a worker."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from urllib.parse import urlencode

import pytest
import yaml

from tests.harness import ROOT, Stream, free_port, program, request, wait_for
from tests.keeper.test_faults import PROMPT

ALERTS = ROOT / "examples" / "alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "examples" / "dashboard.json").read_text())["panels"]
QUERIES = [(panel["title"], target) for panel in PANELS for target in panel["targets"]]


def test_each_alert_links_to_its_section_of_the_runbook():
    sections = re.findall(r"^## (.*)", (ROOT / "docs" / "runbook.md").read_text(), re.M)
    assert [rule["alert"] for rule in RULES] == sections
    for rule in RULES:
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{rule['alert'].lower()}"


@pytest.mark.slow
def test_they_use_metrics_that_exist(worker):
    expressions = [item["expr"] for item in (*RULES, *(target for _, target in QUERIES))]
    used = set(re.findall(r"shadow_\w+", " ".join(expressions)))
    served = request(f"{worker.url}/metrics").read().decode()
    assert used and used <= set(re.findall(r"# TYPE (\w+)", served))


@pytest.mark.extended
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
    plan = tmp_path / "plan.yaml"
    plan.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case]}))
    subprocess.run([program("prometheus", "promtool"), "test", "rules", plan], check=True)


class Prometheus:
    def __init__(self, spawn, home, worker):
        self.address, self.instance = f"127.0.0.1:{free_port()}", f"127.0.0.1:{worker.port}"
        config = {
            # This is the timeout too, and a scrape waits a second for a missing engine.
            "global": {"scrape_interval": "2s", "evaluation_interval": "500ms"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "w", "static_configs": [{"targets": [self.instance]}]}],
        }
        (home / "prometheus.yaml").write_text(yaml.safe_dump(config))
        spawn(
            program("prometheus", "prometheus"),
            f"--config.file={home}/prometheus.yaml",
            f"--storage.tsdb.path={home}/data",
            f"--web.listen-address={self.address}",
        )

    def query(self, expression):
        """Its series, with Grafana's variables filled in. Empty while Prometheus starts."""
        expression = re.sub(r"\$__(range|rate_interval)", "5m", expression)
        query = urlencode({"query": expression.replace("$instance", self.instance)})
        with suppress(OSError), request(f"http://{self.address}/api/v1/query?{query}") as response:
            assert response.status in (200, 503), response.read()
            return json.load(response)["data"]["result"] if response.status == 200 else []
        return []

    def dashboard(self):
        """The value of each line, by its panel and its legend."""
        shown = {}
        for title, target in QUERIES:
            for series in self.query(target["expr"]):
                legend = target.get("legendFormat", "").replace("{{", "{").replace("}}", "}")
                shown[title, legend.format(**series["metric"])] = float(series["value"][1])
        return shown

    def firing(self):
        return {
            series["metric"]["alertname"] for series in self.query('ALERTS{alertstate="firing"}')
        }


@pytest.mark.extended
def test_the_dashboard_and_the_alerts_show_a_kill(spawn, worker, tmp_path):
    prometheus = Prometheus(spawn, tmp_path, worker)
    wait_for(lambda: prometheus.dashboard().get(("Failovers", "")) == 0, "two scrapes", 60)
    assert not prometheus.firing()

    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 10**6}).after(3)
    with request(f"{worker.url}/lines", {"max_tokens": 10**6}) as cut:
        cut.readline()
        wait_for(lambda: prometheus.dashboard()["Open requests", "followed"] == 1)
        worker.complete(PROMPT)
        (tmp_path / "fault").write_text("!flip 2")
        step = (tmp_path / "fault").rename(tmp_path / "quirk.step")
        wait_for(lambda: not step.exists())
        stream.after(len(stream.events) + 5)
        (tmp_path / "quirk").write_text("fail")  # no new shadow
        worker.kill()
    alerts = {"ShadowEngineRequestsFailed", "ShadowEngineCacheDamaged"}
    wait_for(lambda: prometheus.firing() == alerts, "the alerts")
    wait_for(lambda: prometheus.dashboard()["Requests carried over", "continued"])
    shown = prometheus.dashboard()
    assert all(prometheus.query(target["expr"]) for _, target in QUERIES)
    assert {line for line, value in shown.items() if value and "phases" not in line[0]} == {
        ("Workers with no shadow", ""),
        ("Failovers", ""),
        ("Failed requests", ""),
        ("Serving and armed", "serving"),
        ("Failovers by cause", "killed"),
        ("Requests carried over", "continued"),
        ("Failed requests by reason", "cut"),
        ("Cached tokens kept", prometheus.instance),
        ("KV blocks dropped", prometheus.instance),
    }
    assert 0 < shown["A failover's phases", "kv"] < 10 and stream.is_alive()

    os.kill(worker.engine("active")["pid"], signal.SIGKILL)
    wait_for(lambda: prometheus.dashboard().get(("Open requests", "held")) == 1)
    wait_for(lambda: prometheus.dashboard().get(("Workers with no engine", "")) == 1)
