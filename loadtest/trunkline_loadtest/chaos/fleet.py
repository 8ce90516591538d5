"""A chaos run's workers and its two routers, and the clients that reach them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence

from trunkline_loadtest.bench.processes import LocalServers, ServerProcess, wait_until, wait_until_serving
from trunkline_loadtest.chaos.fronts import GrpcClient
from trunkline_loadtest.client.http import HttpServer
from trunkline_protos.transport.channels import Credentials

Connect = Callable[[str, str], GrpcClient]  # From a gRPC target and an API key.

TENANTS = ("a", "b", "c")
WAIT_SECONDS = 300.0  # Whatever takes longer than this is reported as hung.
_POLICIES = ("cost", "least-load")
# The drain is too short for most requests, so that they fail over. The cache is small, so that pages are evicted.
_WORKER_FLAGS = ("--threads=1", "--kv-cache-tokens=4096", "--drain-seconds=0.02")
# A slow machine must cause neither a refusal nor a drain that cuts requests off.
_ROUTER_FLAGS = (f"--max-queue-seconds={10 * WAIT_SECONDS}", f"--drain-seconds={WAIT_SECONDS}")


class Fleet:
    def __init__(
        self,
        *,
        servers: LocalServers,
        models: Sequence[str],
        num_workers: int,
        connect: Connect,
        stack: contextlib.AsyncExitStack,
        worker_flags: Sequence[str] = (),
    ) -> None:
        self.servers = servers
        self.workers = [servers.start_worker(models, *_WORKER_FLAGS, *worker_flags) for _ in range(num_workers)]
        self.routers = [self._start_router(index) for index in range(len(_POLICIES))]
        # By router and tenant.
        self.grpc: dict[tuple[int, str], GrpcClient] = {}
        self.http: dict[tuple[int, str], HttpServer] = {}
        self._num_models, self._connect, self._stack = len(models), connect, stack
        self._failovers: dict[tuple[str, str, str], float] = {}  # By router, model and reason.

    async def wait_until_ready(self) -> None:
        for worker in self.workers:
            await self.wait_until_used(worker)
        self._open_clients()

    async def wait_until_used(self, worker: ServerProcess) -> None:
        for router in self.routers:
            await wait_until_serving(router, worker, self._num_models)

    async def wait_until_dropped(self, worker: ServerProcess) -> None:
        async def is_dropped() -> bool:
            return all([await router.count_models_on(worker) == 0 for router in self.routers])

        await wait_until(is_dropped, f"the routers to drop {worker.name}", WAIT_SECONDS)

    def take_out_of_rotation(self, index: int) -> None:
        """Sends a router's HTTP requests to the other, like a load balancer. gRPC clients fail over by themselves."""
        for tenant in TENANTS:
            self.http[index, tenant] = self.http[1 - index, tenant]

    async def replace_router(self, index: int) -> None:
        """The new router has new ports, so that no client reaches it before it has workers."""
        router = self._start_router(index)
        for worker in self.workers:
            await wait_until_serving(router, worker, self._num_models)
        self.routers[index] = router
        self._open_clients()

    async def count_failovers(self) -> Counter[str]:
        """By the reason that the routers give, including routers that have since been replaced."""
        for router in self.routers:
            for (name, model, reason), value in (await router.metrics()).items():
                if name == "request_moves_total":
                    self._failovers[router.name, model, reason] = value
        counts: Counter[str] = Counter()
        for (_, _, reason), value in self._failovers.items():
            counts[reason] += round(value)
        return counts

    def _start_router(self, index: int) -> ServerProcess:
        return self.servers.start_router(self.workers, f"--routing-policy={_POLICIES[index]}", *_ROUTER_FLAGS)

    def _open_clients(self) -> None:
        for index, router in enumerate(self.routers):
            target = f"ipv4:{router.address},{self.routers[1 - index].address}"
            for tenant, key in self.servers.keys.items():
                self.grpc[index, tenant] = self._connect(target, key)
                self._stack.push_async_callback(self.grpc[index, tenant].close)
                self.http[index, tenant] = HttpServer(router.http.url, Credentials(key))
                self._stack.push_async_callback(self.http[index, tenant].aclose)
