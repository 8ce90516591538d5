"""Assigns the runner's LoRA slots to the adapters of the running sequences."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from trunkline_worker.core.scheduling.running import RunningSequence
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import AdapterLoad, PackedAdapter
from trunkline_worker.core.totals import Totals

# A claimed slot that is idle stays reserved for this many steps in which the scheduler never reaches the claimant.
_RESERVED_STEPS = 16


@dataclass(eq=False, slots=True)
class _Slot:
    number: int
    digest: str = ""
    num_running: int = 0
    users: Counter[tuple[bool, str]] = field(default_factory=Counter)  # The running sequences, by pool and tenant.


@dataclass(eq=False, slots=True)
class _Claim:
    """The sequence that is next in turn for a slot, and the slot that is being emptied for it."""

    sequence: Sequence
    slot: _Slot
    share: float  # Its tenant's, when the claim was made.
    num_missed_steps: int = 0
    last_missed_step: int = 0


def _order(sequence: Sequence) -> tuple[bool, int, int]:
    return sequence.is_batch, sequence.arrival_step, sequence.id


def _user(sequence: Sequence) -> tuple[bool, str]:
    return sequence.is_batch, sequence.tenant


class AdapterSlots:
    """An adapter stays in its slot until another needs it. The least recently used idle one is evicted first.

    Busy adapters could keep every slot for ever. So the oldest sequence that finds none claims the least busy one,
    which then takes no newer sequence. Between tenants, the one with fewer slots for its weight goes first.
    """

    def __init__(self, num_slots: int, default: PackedAdapter | None = None) -> None:
        self.default = default  # For the sequences that have no adapter of their own.
        self.running: frozenset[str] = frozenset()  # The digests of the adapters in the batch.
        self._slots = [_Slot(number) for number in range(1, num_slots + 1)]  # Slot 0 is the base model.
        self._idle = dict.fromkeys(self._slots)  # The least recently used comes first.
        self._by_digest: dict[str, _Slot] = {}
        self._loads: dict[int, AdapterLoad] = {}
        self._claim: _Claim | None = None

    def may_admit(self, sequence: Sequence, step: int) -> bool:
        """Whether a waiting sequence can have a slot now. If not, it may claim one."""
        claim = self._claim
        if claim is not None and claim.sequence is sequence:
            claim.num_missed_steps = 0
        if self._find(sequence) is not None:
            return True
        if claim is None or self._precedes(sequence, claim):
            self._claim = _Claim(sequence, min(self._slots, key=lambda slot: slot.num_running), self._share(sequence))
        elif not claim.slot.num_running and claim.last_missed_step != step:
            claim.num_missed_steps, claim.last_missed_step = claim.num_missed_steps + 1, step
            if claim.num_missed_steps > _RESERVED_STEPS:  # It is too far back in its queue, behind those turned away.
                self._claim = None
        return False

    def displaced_by(self, sequence: Sequence, running: Iterable[RunningSequence]) -> list[RunningSequence]:
        """Return the sequences that must give up their slot to a waiting one, which then has the claim to it.

        They have batch priority, or their tenants keep at least the share that the newcomer's gets.
        """
        if self._idle or self._find(sequence) is not None:
            return []
        claim = self._claim
        if claim is not None and claim.sequence is not sequence and not self._precedes(sequence, claim):
            return []
        groups: dict[int, list[RunningSequence]] = {}
        for each in running:
            if each.adapter_slot:
                groups.setdefault(each.adapter_slot, []).append(each)
        others = {_user(each.sequence): each.sequence for group in groups.values() for each in group}
        share = self._share(sequence, 1)
        yielding = {
            user
            for user, other in others.items()
            if (self._share(other, -1) >= share if other.is_batch == sequence.is_batch else other.is_batch)
        }
        slots = [slot for slot in self._slots if slot.users.keys() <= yielding - {_user(sequence)}]
        if not slots:
            return []
        slot = min(slots, key=lambda slot: (not all(is_batch for is_batch, _ in slot.users), slot.num_running))
        self._claim = _Claim(sequence, slot, self._share(sequence))
        return groups[slot.number]

    def take(self, sequence: Sequence, totals: Totals) -> int:
        """Return the slot of a sequence that is being admitted. The next plan loads its adapter, if need be."""
        if (adapter := sequence.adapter) is None:
            return 0
        slot = self._find(sequence)
        assert slot is not None
        if slot.digest != adapter.digest:
            totals.adapter_evictions += self._by_digest.pop(slot.digest, None) is not None
            totals.adapter_loads += 1
            slot.digest, self._by_digest[adapter.digest] = adapter.digest, slot
            self._loads[slot.number] = AdapterLoad(slot.number, adapter)
        if not slot.num_running:
            del self._idle[slot]
            self.running |= {slot.digest}
        slot.num_running += 1
        slot.users[_user(sequence)] += 1
        self.withdraw(sequence.id)
        return slot.number

    def release(self, running: RunningSequence) -> None:
        if running.adapter_slot:
            slot = self._slots[running.adapter_slot - 1]
            slot.num_running -= 1
            slot.users -= Counter([_user(running.sequence)])
            if not slot.num_running:
                self._idle[slot] = None
                self.running -= {slot.digest}

    def withdraw(self, sequence_id: int) -> None:
        """Drop the claim of a sequence that no longer waits."""
        if self._claim is not None and self._claim.sequence.id == sequence_id:
            self._claim = None

    def take_loads(self) -> tuple[AdapterLoad, ...]:
        loads, self._loads = self._loads, {}
        return tuple(loads.values())

    def _share(self, sequence: Sequence, change: int = 0) -> float:
        """The slots that the sequence's tenant uses in its pool, for the tenant's weight."""
        user = _user(sequence)
        return (sum(user in slot.users for slot in self._slots) + change) / sequence.weight

    def _precedes(self, sequence: Sequence, claim: _Claim) -> bool:
        if sequence.is_batch == claim.sequence.is_batch and sequence.tenant != claim.sequence.tenant:
            return self._share(sequence) < claim.share
        return _order(sequence) < _order(claim.sequence)

    def _find(self, sequence: Sequence) -> _Slot | None:
        """Return the slot that has the sequence's adapter, or else one to evict, unless another sequence claims it."""
        assert sequence.adapter is not None
        claim, digest, closed = self._claim, sequence.adapter.digest, None
        if claim is not None and not self._precedes(sequence, claim):
            assert claim.sequence.adapter is not None
            closed = None if claim.sequence.adapter.digest == digest else claim.slot
        if (slot := self._by_digest.get(digest)) is not None:
            return None if slot is closed else slot
        return next((each for each in self._idle if each is not closed), None)
