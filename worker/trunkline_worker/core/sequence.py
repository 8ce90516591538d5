"""A sequence: one choice of one request, from its submission until it finishes."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from trunkline_protos.hashes import page_hashes
from trunkline_worker.core.image_parts import PlacedImage
from trunkline_worker.core.masks import Grammar
from trunkline_worker.core.step import ChunkResult, ImageSpan, Logprob, PackedAdapter, Sampling


class FinishReason(Enum):
    STOP = auto()
    LENGTH = auto()
    INVALID_LOGITS = auto()
    GRAMMAR_FAILED = auto()
    NO_ALLOWED_TOKEN = auto()
    ONLY_BAD_WORDS = auto()


class SequenceOutput(NamedTuple):
    """What one step generated for one sequence."""

    sequence_id: int
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...]
    prompt_logprobs: tuple[Logprob, ...]
    num_cached_tokens: int
    finish: FinishReason | None


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """The state of a sequence that outlives preemption. Its row and pages are in `RunningSequence`."""

    id: int
    token_ids: list[int]  # The prompt, followed by the output so far.
    num_prompt_tokens: int
    max_tokens: int
    sampling: Sampling
    stop_token_ids: frozenset[int] = frozenset()
    root_hash: bytes = b""  # Starts the chain of page hashes. Only sequences with the same root share cached pages.
    tenant: str = ""
    weight: float = 1.0  # Its tenant's weight in the sharing of rows and pages.
    priority: int = 0  # A lower value is scheduled before the other sequences of its tenant.
    is_batch: bool = False  # A batch-priority sequence uses only the capacity that interactive ones leave.
    grammar: Grammar | None = None
    adapter: PackedAdapter | None = None  # It keeps this content to its end. `root_hash` must cover it.
    images: tuple[PlacedImage, ...] = ()

    max_length: int = field(init=False)
    arrival_step: int = field(default=0, init=False)
    num_cached_tokens: int | None = field(default=None, init=False)  # The prefix cache hit at its first admission.
    num_matched_pages: int = field(default=0, init=False)  # The prefix cache hit at its last lookup while waiting.
    num_ever_computed: int = field(default=0, init=False)  # The furthest position reached, to count recomputation.
    prompt_logprobs: list[Logprob] | None = field(init=False)  # Collected so far. None if not wanted or already sent.
    _hashes: list[bytes] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.prompt_logprobs = None if self.sampling.prompt_logprobs is None else []
        self.max_length = self.num_prompt_tokens + self.max_tokens

    @property
    def image_spans(self) -> tuple[ImageSpan, ...]:
        return tuple(span for each in self.images for span in each.spans)

    def hashes(self, page_size: int) -> list[bytes]:
        """Return the hash of each full page. Only the pages that filled up since the last call are hashed."""
        start = len(self._hashes) * page_size
        if len(self.token_ids) - start >= page_size:
            parent = self._hashes[-1] if self._hashes else self.root_hash
            images = [each.image for each in self.images if each.image.start >= start]
            self._hashes += page_hashes(parent, self.token_ids[start:], page_size, images, start)
        return self._hashes

    def share_prompt_hashes(self, first: "Sequence", page_size: int) -> None:
        """Take the prompt's hashes from another choice of the same request, so that a request hashes it only once."""
        self._hashes = first.hashes(page_size)[: self.num_prompt_tokens // page_size]

    def num_reusable_pages(self, page_size: int) -> int:
        """Return the most pages that it may take from the prefix cache.

        The last token is always computed, because its logits are needed. With prompt logprobs, every token's are.
        """
        return 0 if self.prompt_logprobs is not None else (len(self.token_ids) - 1) // page_size

    def needs_mask(self, position: int) -> bool:
        return self.grammar is not None and position >= self.grammar.masks_from

    def accept(self, result: ChunkResult) -> SequenceOutput:
        """Append a chunk's sampled tokens, up to the first stop token or the length limit."""
        token_ids, logprobs, _, invalid_logits = result
        goes_on = len(token_ids) == 1 and len(self.token_ids) + 1 < self.max_length and not invalid_logits
        if goes_on and self.prompt_logprobs is None and token_ids[0] not in self.stop_token_ids:  # Nearly every token.
            self.token_ids += token_ids
            return SequenceOutput(self.id, token_ids, logprobs, (), self.num_cached_tokens or 0, None)
        count = 0
        finish = self._cause_of_failure() if result.invalid_logits else None
        while finish is None and count < len(result.token_ids) and len(self.token_ids) < self.max_length:
            self.token_ids.append(result.token_ids[count])
            count += 1
            if self.token_ids[-1] in self.stop_token_ids:
                finish = FinishReason.STOP
        if finish is None and len(self.token_ids) >= self.max_length:
            finish = FinishReason.LENGTH
        prompt_logprobs = tuple(self.prompt_logprobs or ())
        self.prompt_logprobs = None
        return SequenceOutput(
            sequence_id=self.id,
            token_ids=result.token_ids[:count],
            logprobs=result.logprobs[:count],
            prompt_logprobs=prompt_logprobs,
            num_cached_tokens=self.num_cached_tokens or 0,
            finish=finish,
        )

    def _cause_of_failure(self) -> FinishReason:
        """The sampler reports invalid logits for NaN, but also if every token was masked."""
        sampling, grammar = self.sampling, self.grammar
        if grammar is not None and grammar.failed:
            return FinishReason.GRAMMAR_FAILED
        masks = [sampling.allowed_mask] if sampling.allowed_mask else []
        if grammar is not None and not grammar.is_busy and (masks or sampling.banned):
            masks.append(grammar.mask(self.token_ids))
        left = -1  # A bit for each token that may be sampled.
        for mask in masks:
            left &= int.from_bytes(mask, "little")
        output = self.token_ids[self.num_prompt_tokens :]
        if len(output) < sampling.min_tokens:
            left &= ~sum(1 << token for token in set(sampling.suppressed_token_ids))
        if not left:
            return FinishReason.NO_ALLOWED_TOKEN
        if sampling.banned and not left & ~sum(1 << token for token in sampling.banned.banned_after(output)):
            return FinishReason.ONLY_BAD_WORDS
        return FinishReason.INVALID_LOGITS
