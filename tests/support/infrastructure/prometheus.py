"""A real Prometheus on loopback, with the configuration and the rules in deploy/prometheus."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.support.waiting import wait_until

SHIPPED = Path(__file__).parents[3] / "deploy/prometheus"

_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, timeout=30):
    with _WITHOUT_PROXY.open(url, timeout=timeout) as response:
        return response.read().decode()


def require(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, path, **parameters):
        query = urllib.parse.urlencode(parameters)
        return json.loads(fetch(f"http://{self._address}/api/v1/{path}?{query}"))["data"]

    def query(self, promql):
        """The value of each series that the query gives now."""
        return [float(series["value"][1]) for series in self.get("query", query=promql)["result"]]

    def targets(self, scrape_job):
        active = self.get("targets")["activeTargets"]
        return sorted(t["labels"]["instance"] for t in active if t["scrapePool"] == scrape_job)


def shipped_config(coordinators, credentials=None):
    """prometheus.yaml at a faster pace, for these HTTP addresses and this viewer's folder."""
    text = (SHIPPED / "prometheus.yaml").read_text()
    if credentials:
        text = text.replace("/etc/quadriga", str(credentials))
    else:
        text = re.sub(r"(?m)^( +)(authorization|tls_config):\n(\1 .*\n)+", "", text)
        text = text.replace("https", "http")
    config = yaml.safe_load(text)
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
    config["rule_files"] = [str(SHIPPED / name) for name in config["rule_files"]]
    coordinator_job, worker_job = config["scrape_configs"]
    coordinator_job["static_configs"] = [{"targets": coordinators}]
    [discovery] = worker_job["http_sd_configs"]
    worker_job["http_sd_configs"] = [
        discovery
        | {"url": discovery["url"].replace("coordinator:7461", address), "refresh_interval": "1s"}
        for address in coordinators
    ]
    return config


@contextlib.contextmanager
def running_prometheus(folder, config):
    config_file, log = folder / "prometheus.yml", folder / "prometheus.log"
    config_file.write_text(json.dumps(config))
    command = [
        require("prometheus"),
        f"--config.file={config_file}",
        f"--storage.tsdb.path={folder / 'tsdb'}",
        "--web.listen-address=127.0.0.1:0",
    ]
    with log.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as server:
        try:
            wait_until(lambda: "ready to receive" in log.read_text(), "Prometheus to start")
            yield Prometheus(re.search(r'Listening on".*address=(\S+)', log.read_text())[1])
        finally:
            server.kill()
