"""A real router, from PyPI."""

import json

from tests.harness import free_port, program, request, wait_for


class Router:
    def __init__(self, spawn, kind):
        self.spawn, self.kind, self.port, self.metrics_port = spawn, kind, free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self, *flags):
        command = [program("routers", "python"), "-m", f"{self.kind}_router.launch_router"]
        command += ["--host", "127.0.0.1", "--port", self.port, *flags]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", self.metrics_port]
        self.process = self.spawn(*command)

    def workers(self, headers=None):
        try:
            listed = json.load(request(f"{self.url}/workers", headers=headers))["workers"]
        except OSError:
            return None
        return sorted(worker["url"] for worker in listed if worker["is_healthy"])

    def lists(self, *urls):
        wait_for(lambda: self.workers() == sorted(urls), f"the router to list {urls}", 60)

    def breaker_changes(self):
        text = request(f"http://127.0.0.1:{self.metrics_port}/metrics").read().decode()
        assert "_cb_" in text
        return [line for line in text.splitlines() if "transitions" in line and 'to="open"' in line]
