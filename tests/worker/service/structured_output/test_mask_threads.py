"""One tenant's slow grammars cannot keep the threads that steps wait for."""

import threading
from types import SimpleNamespace

from tests.support.cluster import until
from trunkline_worker.service.structured_output import mask_threads
from trunkline_worker.service.structured_output.mask_threads import PROBATION_MASKS, PROBATION_SECONDS, MaskThreads
from trunkline_worker.service.structured_output.matchers import RequestGrammar


class FakeMasks:
    """A request with one choice, which records the kind of thread that computes each of its masks."""

    def __init__(self, tenant, seconds=0.0, wait=lambda: None):
        request = RequestGrammar(None, tenant, 1)
        self.grammar = SimpleNamespace(request=request, is_busy=False, is_closed=False, has_mask=lambda _: False)
        self.token_ids, self.threads, self._seconds, self._wait = [], [], seconds, wait

    def compute(self):
        self.threads.append(threading.current_thread().name.partition("-")[0])
        self._wait()
        self.grammar.request.charge_mask(self._seconds)
        return [b""]

    async def run(self, threads, num_masks=1):
        for _ in range(num_masks):
            threads.compute([self])
            await until(lambda: not self.grammar.is_busy)
        return self.threads


async def test_a_tenants_new_requests_start_as_slow_for_a_while_after_a_slow_one():
    now = 0.0
    threads = MaskThreads(lambda: None, lambda: now)
    assert await FakeMasks("a", seconds=2.0).run(threads) == ["quick"]
    now += PROBATION_SECONDS - 1
    assert await FakeMasks("a").run(threads, PROBATION_MASKS + 1) == ["slow"] * PROBATION_MASKS + ["quick"]
    assert await FakeMasks("b").run(threads) == ["quick"]
    now += 2
    assert await FakeMasks("a").run(threads) == ["quick"]


async def test_a_tenants_stuck_masks_leave_quick_threads_for_others(monkeypatch):
    monkeypatch.setattr(mask_threads, "STEP_WAIT_SECONDS", 0.001)
    threads, release = MaskThreads(lambda: None), threading.Event()
    stuck = [FakeMasks("a", wait=release.wait) for _ in range(3)]
    try:
        for each in stuck:
            threads.compute([each])
            await until(lambda each=each: each.threads)
        assert [each.threads for each in stuck] == [["quick"], ["quick"], ["slow"]]
        assert await FakeMasks("b").run(threads) == ["quick"]
    finally:
        release.set()
