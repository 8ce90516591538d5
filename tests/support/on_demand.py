"""Workers whose language models load on demand, for a `Cluster`."""

import contextlib
import threading
import zlib

from tests.support import vocabularies
from tests.support.cluster import ANY_PORTS, GatedRunner, fake_model, until
from trunkline_worker.config import ServiceConfig, StartupError
from trunkline_worker.server import Worker
from trunkline_worker.startup.loaded import Models

PROMPT = list(range(3, 40))


def answer(name, prompt, count):
    """What the fake model of this name generates."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(3 + zlib.crc32(repr((name, tokens)).encode()) % (vocabularies.VOCAB_SIZE - 3))
    return tokens[len(prompt) :]


class FakeOnDemand:
    """A wake waits for `may_wake`, and fails if there is an `error`. Steps wait for `gate`."""

    def __init__(self, name, loaded, step_seconds):
        self.name, self.error, self.step_seconds = name, None, step_seconds
        self.may_wake, self.gate = threading.Event(), threading.Event()
        self.may_wake.set()
        self.gate.set()
        self.runner, self.num_wakes, self.most_loaded, self._loaded = None, 0, 0, loaded

    def wake(self):
        self._loaded.add(self.name)
        self.most_loaded, self.num_wakes = max(self.most_loaded, len(self._loaded)), self.num_wakes + 1
        self.may_wake.wait()
        if self.error:
            raise StartupError(self.error)
        self.runner = GatedRunner(lambda context, _: answer(self.name, context, 1)[0], self.step_seconds)
        self.runner.reset()
        self.runner.gate = self.gate
        return fake_model(self.runner, self.name, tokenizer=vocabularies.byte_level([f"<{self.name}>"]), eos=())

    def release(self):
        self._loaded.remove(self.name)


async def start_worker(cluster, load, **options):
    worker = Worker(load, ServiceConfig(**options))
    worker.runner, worker.stack = GatedRunner(None), contextlib.AsyncExitStack()
    cluster.stack.push_async_callback(cluster.stop_worker, worker)
    await worker.stack.enter_async_context(worker.running(ANY_PORTS))
    await worker.wait_loaded()
    cluster.workers.append(worker)
    return worker


async def add_fake_worker(cluster, names="abc", max_loaded=1, step_seconds=0.0, **options):
    """Its `fakes` are the models by name, and `loaded` has the names of those in memory."""
    loaded = set()
    fakes = {name: FakeOnDemand(name, loaded, step_seconds) for name in names}
    models = Models(None, on_demand=list(fakes.values()), max_loaded=max_loaded)
    worker = await start_worker(cluster, lambda: models, **options)
    worker.fakes, worker.loaded = fakes, loaded
    for fake in fakes.values():
        cluster.stack.callback(fake.may_wake.set)
        cluster.stack.callback(fake.gate.set)
    return worker


async def ask(client, name, count=4, prompt=PROMPT, **options):
    reply = await client.generate(prompt, model=name, max_tokens=count, ignore_eos=True, **options)
    assert list(reply.choices[0].token_ids) == answer(name, prompt, count)
    return reply


def copies(router, name):
    return list(router.dispatcher.registry.models[name].balancer.placement.copies.values())


async def until_known(router, **states):
    """Each model has its own stream, so news of one may come after another's tokens."""
    await until(
        lambda: all(each.residency.state.name == states[name] for name in states for each in copies(router, name))
    )


def num_held(worker, index):
    return len(worker.service.model_services[index]._held)
