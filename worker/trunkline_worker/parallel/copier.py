"""Every rank keeps its own part of each page in the tiers. Rank 0 decides what all of them copy."""

from collections import defaultdict, deque
from collections.abc import Sequence

from trunkline_worker.core.step import Masks, Runner, StepPlan, StepResult
from trunkline_worker.core.tiers.copies import Copied, Copier, Exchange
from trunkline_worker.parallel.group import Group


class GroupCopier:
    """Rank 0's copier. It also wraps the runner, because replies and results arrive in one order on each connection.

    Later pipeline stages are busy with earlier plans, so their replies are read only once those plans have finished.
    """

    def __init__(self, runner: Runner, own: Copier, group: Group) -> None:
        self.depth = runner.depth
        self._runner, self._own, self._group = runner, own, group
        self._results: defaultdict[int, list[Copied]] = defaultdict(list)
        self._finished: list[Copied] = []
        # The exchanges whose replies are unread, before each plan in flight and after the last.
        self._num_unread = deque([0])

    def launch(self, plan: StepPlan) -> None:
        self._runner.launch(plan)
        self._num_unread.append(0)

    def sample_tokens(self, masks: Masks) -> None:
        self._runner.sample_tokens(masks)

    def wait(self) -> StepResult:
        self._read_later_stages()
        self._num_unread.popleft()
        return self._runner.wait()

    def exchange(self, message: Exchange) -> Sequence[Copied]:
        group = self._group
        group.post(message, range(1, group.size))
        self._add(self._own.exchange(message))
        for rank in range(1, group.shard.tensor_size):
            self._add(group.take(rank))
        self._num_unread[-1] += 1
        if len(self._num_unread) == 1:
            self._read_later_stages()
        finished, self._finished = self._finished, []
        return finished

    def wait_for_copies(self) -> None:
        self._own.wait_for_copies()

    def take_disk_changes(self) -> dict[bytes, bool]:
        """If another rank's disk lacks an entry, the read fails and the entry is written again."""
        return self._own.take_disk_changes()

    def close(self) -> None:
        self._own.close()

    def _read_later_stages(self) -> None:
        for _ in range(self._num_unread[0]):
            for rank in range(self._group.shard.tensor_size, self._group.size):
                self._add(self._group.take(rank))
        self._num_unread[0] = 0

    def _add(self, results: Sequence[Copied]) -> None:
        """A copy has finished when it has on every rank, and only as far as on the worst."""
        for result in results:
            self._results[result.id].append(result)
            if len(self._results[result.id]) == self._group.size:
                _, counts, seconds = zip(*self._results.pop(result.id), strict=True)
                self._finished.append(Copied(result.id, min(counts), max(seconds)))
