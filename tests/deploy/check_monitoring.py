"""The dashboard, the alerts and the autoscaler's queries, on real Prometheus."""

import contextlib
import json
import math
import re
import sys
import time
import urllib.parse

import pytest
import yaml

from tests.deploy.tools import CHART, background, http, run, wait_for
from tests.support import ROOT
from tests.support.processes import free_ports
from trunkline import TrunklineError

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
RULES = [
    rule for group in yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"] for rule in group["rules"]
]
VARIABLES = {"$namespace": "models", "$model": "tiny", "$__rate_interval": "1m"}


def scrape_configs(release):
    """What the Prometheus operator makes of the chart's ServiceMonitors."""
    for role, service, pods in (
        ("router", "trunkline", [release.router]),
        ("worker", "trunkline-workers", release.workers.values()),
    ):
        monitor = release.objects["ServiceMonitor", f"trunkline-{role}"]["spec"]
        service_labels = release.objects["Service", service]["metadata"]["labels"]
        assert monitor["selector"]["matchLabels"].items() <= service_labels.items()
        deployment = "trunkline-router" if role == "router" else "trunkline-worker-default"
        own = release.objects["Deployment", deployment]["spec"]["template"]["metadata"]["labels"]
        labels = {name.replace("-", "_"): own[name] for name in monitor["podTargetLabels"] if name in own}
        (endpoint,) = monitor["endpoints"]
        targets = [pod.address(endpoint["port"]) for pod in pods]
        yield {
            "job_name": service,
            "metrics_path": endpoint["path"],
            "scheme": endpoint.get("scheme", "http"),
            "tls_config": {"ca_file": str(release.authority)},
            "static_configs": [{"targets": targets, "labels": labels | {"namespace": "models", "service": service}}],
        }


class Prometheus:
    def __init__(self, url, process):
        self.url, self.process = url, process
        self.at = None  # The time at which queries are evaluated, if it is not the present.

    def stop_time(self):
        """Fix `at` after a new, good scrape of each pod. A scrape that times out hides all of a pod's series."""

        def scraped_now():
            now = time.time()
            wait_for(lambda: len(self.values(f"timestamp(up) > {now}")) == 3, self.process)
            return now  # Every scrape that began before it has ended.

        scraped_now()
        self.at = wait_for(lambda: self.values(f"up @ {(now := scraped_now())}") == [1] * 3 and now, self.process)

    def values(self, query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        parameters = {"query": query} | ({"time": self.at} if self.at else {})
        status, text = http(f"{self.url}/api/v1/query?{urllib.parse.urlencode(parameters)}")
        assert status == 200, text
        values = [float(series["value"][1]) for series in json.loads(text)["data"]["result"]]
        return [value for value in values if math.isfinite(value)]


@pytest.fixture(scope="module")
def prometheus(release, tmp_path_factory):
    """It has scraped the chart's pods under k6's load, after a refusal."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_ports(1)[0]}"
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": list(scrape_configs(release))}
    (folder / "config.yaml").write_text(json.dumps(config))
    flags = f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"
    with background(folder / "log", "prometheus", *flags, f"--web.listen-address={address}") as process:
        prometheus = Prometheus(f"http://{address}", process)
        refuse_some(release)
        wait_for(lambda: http(f"{prometheus.url}/-/ready")[0] == 200 and prometheus.values("up") == [1] * 3, process)
        target = f"--address={release.router.address('grpc')}", f"--cacert={release.authority}", f"--output={folder}"
        options = "--tool=k6", "--scenario=shared-prefix", "--call=stream", "--seconds=3", "--scale=10"
        run(sys.executable, "-m", "trunkline_loadtest.scenarios", *target, *options, cwd=ROOT, env=release.environment)
        prometheus.stop_time()
        yield prometheus


def refuse_some(release):
    with release.client(release.limited_key) as client:
        for _ in range(2):  # The first leaves its tenant in debt.
            with contextlib.suppress(TrunklineError):
                client.generate("Hi", max_tokens=4)


def needs_gpu(query):
    return "trunkline_gpu_" in query or "DCGM_" in query


def test_every_dashboard_query_that_needs_no_gpu_returns_data(prometheus):
    wanted = [query for query in QUERIES if not needs_gpu(query)]
    assert len(wanted) > len(QUERIES) / 2
    assert [query for query in wanted if not prometheus.values(query)] == []
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert prometheus.values(f'{metric}{{{label}="{VARIABLES["$" + variable["name"]]}"}}')


def test_gpu_queries_and_alerts_parse_and_name_only_metrics_that_exist(prometheus):
    source = (ROOT / "worker/trunkline_worker/telemetry/metrics.py").read_text()
    source += (ROOT / "worker/trunkline_worker/service/repository/model_set.py").read_text()
    for query in *filter(needs_gpu, QUERIES), *(rule["expr"] for rule in RULES):
        prometheus.values(query)
        for name in re.findall(r"trunkline_(\w+)", query):
            is_absent = name.startswith(("gpu_", "repository_"))  # This release has no GPU and no repository.
            assert f'"{name}"' in source if is_absent else prometheus.values(f"trunkline_{name}"), name


def test_the_autoscalers_queries_each_return_one_number(release, prometheus):
    triggers = release.objects["ScaledObject", "trunkline-worker-default"]["spec"]["triggers"]
    assert [len(prometheus.values(trigger["metadata"]["query"])) for trigger in triggers] == [1, 1]


def test_promtool_fires_each_alert_and_the_manual_covers_it():
    path = ROOT / "deploy/alerts_test.yaml"
    run("promtool", "test", "rules", path)
    checks = [check for test in yaml.safe_load(path.read_text())["tests"] for check in test["alert_rule_test"]]
    names = {rule["alert"] for rule in RULES}
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == names
    assert set(re.findall(r"^\| `(Trunkline\w+)`", (ROOT / "docs/operations.md").read_text(), re.M)) == names
