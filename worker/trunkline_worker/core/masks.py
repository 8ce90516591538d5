"""How the scheduler gets the token masks for structured output, without knowing how they are computed."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class Grammar(Protocol):
    """The structured-output state of one sequence. The sequence owns it, so it survives preemption."""

    @property
    def masks_from(self) -> int:
        """It allows every token at the positions before this one, so a step need not wait for their masks."""

    @property
    def failed(self) -> bool: ...

    @property
    def is_busy(self) -> bool:
        """Whether a mask that came too late for its step is still being computed. The sequence waits for it."""

    def mask(self, token_ids: list[int]) -> bytes:
        """Return the bitmask of tokens that may follow `token_ids`. A grammar that has failed allows none."""

    def masks_after(self, drafts: tuple[int, ...]) -> list[bytes]:
        """Return the bitmask after each draft token, continuing from the last call to `mask`.

        This does not advance the grammar. It may stop early, such as at a draft token that is not allowed.
        """

    def close(self) -> None:
        """Drop the work that is queued for a sequence that was cancelled."""


class MaskRequest(NamedTuple):
    grammar: Grammar
    token_ids: list[int]
    drafts: tuple[int, ...]

    def compute(self) -> list[bytes]:
        masks = [self.grammar.mask(self.token_ids)]
        return masks + self.grammar.masks_after(self.drafts) if self.drafts else masks


# Returns the masks for each request of one step, or None for one whose masks are late.
ComputeMasks = Callable[[list[MaskRequest]], list[list[bytes] | None]]


def compute_inline(requests: list[MaskRequest]) -> list[list[bytes] | None]:
    return [request.compute() for request in requests]
