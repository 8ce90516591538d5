"""What routing knows about LoRA adapters: which ones each worker holds, and what getting another would cost."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class HeldAdapters:
    """One worker's last report. Adapters are known by the digests of their content."""

    num_slots: int = 1
    loaded: frozenset[bytes] = frozenset()
    in_use: frozenset[bytes] = frozenset()  # They have a slot, or wait for one.
    byte_seconds: float = 0.0


_UNREPORTED = HeldAdapters()


@dataclass(frozen=True, kw_only=True)
class WantedAdapter:
    """One request's adapter."""

    digest: bytes
    num_bytes: int
    held: Mapping[str, HeldAdapters]  # By the worker's boot id. It is kept up to date.
    lacking: set[str] = field(default_factory=set)  # The boot ids of workers whose files turned out to differ.

    def delay(self, boot_id: str, sent: Set[bytes], request_seconds: float) -> float:
        """Estimate the seconds until a worker can run the adapter. `sent` has those of this router's requests there."""
        held = self.held.get(boot_id, _UNREPORTED)
        if self.digest in sent or self.digest in held.in_use:
            return 0.0
        load_seconds = 0.0 if self.digest in held.loaded else self.num_bytes * held.byte_seconds
        # A slot's requests have on average half of their time left, and those that wait already go first.
        num_ahead = len(held.in_use | sent) - held.num_slots
        return load_seconds + (request_seconds * (0.5 + num_ahead / held.num_slots) if num_ahead >= 0 else 0.0)
