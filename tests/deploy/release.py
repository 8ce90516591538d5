"""The chart with all of its security on, running as a router and two workers of a tiny real model."""

import contextlib
import json
import os
import secrets

from tests.deploy.node import Node
from tests.deploy.tools import certificate, render, wait_for
from tests.support.adapters import make_adapter
from tests.support.checkpoints import make_checkpoint
from tests.support.processes import free_ports
from trunkline import Client

WORKER_IPS = "127.0.0.2", "127.0.0.3"


class Release:
    def __init__(self, folder):
        self.key, self.limited_key, self.authority = secrets.token_hex(), secrets.token_hex(), folder / "front.crt"
        self.environment = {**os.environ, "TRUNKLINE_API_KEY": self.key, "TRUNKLINE_CA_FILE": str(self.authority)}
        self.claims = {"models": folder / "models", "kernels": folder / "kernels", "pages": folder / "pages"}
        (folder / "models/tiny").mkdir(parents=True)
        (folder / "kernels").mkdir()
        (folder / "pages").mkdir()
        make_checkpoint(folder / "models/tiny", max_position_embeddings=8192)
        make_adapter(folder / "models/tiny", folder / "models/adapters/tuned")
        router, worker = certificate(folder, "router"), certificate(folder, "trunkline-worker")
        stored = {
            "keys": {"api-keys": f"{self.key} main\n{self.limited_key} limited\n"},
            "front": certificate(folder, "front"),
            "link": {"worker-secret": secrets.token_hex()},
            "router": router | {"ca.crt": worker["tls.crt"]},
            "worker": worker | {"ca.crt": router["tls.crt"]},
            "hub": {"token": "unused"},
        }
        self.node = Node(folder, stored, self.claims, WORKER_IPS)
        self.values = {
            "listenAddress": "127.0.0.1",
            "ports": dict(zip(("routerGrpc", "routerHttp", "workerGrpc", "workerHttp"), free_ports(4), strict=True)),
            "router": {"tenants": {"limited": {"tokensPerMinute": 1}}},
            "worker": {
                "model": "/models/tiny",
                "servedModelName": "tiny",
                "device": "cpu",
                "drainSeconds": 0,  # So that a rollout has to move its streams.
                "options": {
                    "threads": 1,
                    "enableLora": True,
                    "loraDir": "/models/adapters",
                    "maxLoadedModels": 1,
                    "kvOffloadingSize": 0.05,
                    "kvOffloadingDiskSize": 0.1,
                },
                "kvOffloadingVolume": {"persistentVolumeClaim": {"claimName": "pages"}},
                "hubTokenSecret": "hub",
                "modelVolume": {"persistentVolumeClaim": {"claimName": "models"}},
                "cacheVolume": {"persistentVolumeClaim": {"claimName": "kernels"}},
                "autoscaling": {"enabled": True},
            },
            "security": {
                "apiKeysSecret": "keys",
                "tlsSecret": "front",
                "workerSecret": "link",
                "mutualTls": {"enabled": True, "routerCertSecret": "router", "workerCertSecret": "worker"},
            },
            "monitoring": {
                "prometheusUrl": "http://127.0.0.1",
                "serviceMonitor": {"enabled": True, "tlsConfig": {"serverName": "front"}},
            },
        }
        self.objects = render(self.values)
        self.workers = {}

    def start_worker(self, ip):
        objects = render(self.values | {"listenAddress": ip})
        self.workers[ip] = self.node.start(objects, "trunkline-worker-default", ip)
        return self.workers[ip]

    def wait_for_workers(self):
        for worker in self.workers.values():
            worker.wait_until("startup")
        self.router.wait_until("readiness")
        with self.client() as client:
            wait_for(lambda: len(client.list_models()[0].workers) == len(self.workers), self.router.process)

    def client(self, key=None):
        return Client(self.router.address("grpc"), api_key=key or self.key, tls=str(self.authority))

    def request_logs(self):
        lines = self.router.process.log_path.read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and "request_id" in line]


@contextlib.contextmanager
def running_release(folder):
    release = Release(folder)
    with release.node:
        release.router = release.node.start(release.objects, "trunkline-router", "127.0.0.1")
        release.router.wait_until("startup")
        release.router_alone = {kind: release.router.probe(kind) for kind in ("liveness", "readiness")}
        for ip in WORKER_IPS:
            release.start_worker(ip)
        release.wait_for_workers()
        yield release
