"""The messages between the scheduler and a model runner.

They are immutable and picklable, because they are also sent to the other ranks of a parallel worker. Those that are
created for every token are named tuples, which are three times as fast to build as frozen dataclasses.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from trunkline_worker.core.bad_words import BadWords


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """The sampling parameters of one sequence.

    The random noise depends only on the seed, the choice index and the token's position. Batching, preemption and
    speculative decoding therefore do not change it. A field that the `SamplingParams` proto also has is filled from
    the proto's field of the same name.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0
    choice: int = 0  # The index of this sequence among its request's `n` choices.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_ranks: bool = False
    min_tokens: int = 0
    suppressed_token_ids: tuple[int, ...] = ()  # These cannot be sampled until the output has `min_tokens`.
    allowed_mask: bytes = b""  # `allowed_token_ids`, laid out like one of `Masks`. Empty if all are allowed.
    banned: BadWords | None = None


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability, and the most likely tokens at its position as (token id, logprob) pairs."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    rank: int = 0  # 0 unless it was asked for.


class ImageSpan(NamedTuple):
    """A run of placeholder tokens in a prompt. An image that is cut into tiles has one for each tile."""

    start: int
    length: int
    grid: tuple[int, int] = (0, 0)  # Its rows and columns of tokens. Only multimodal RoPE needs them.

    @property
    def end(self) -> int:
        return self.start + self.length


class ImageEmbeddings(NamedTuple):
    """What replaces the embeddings of a row's placeholder tokens, from position `start` on."""

    row: int
    start: int
    values: Any  # A tensor [tokens, `ModelConfig.image_width`], on the host or on rank 0's device.


def chunk_end(images: Sequence[ImageSpan], start: int, end: int) -> int:
    """Return where a chunk may end, if attention is bidirectional inside these images.

    A token needs the keys of its whole image, so `end` moves back to the start of the image that it would cut. If that
    leaves nothing, it moves forward to the image's end. A chunk may start inside an image, as after a cache hit.
    """
    for image in images:
        if image.start < end < image.end:
            return image.start if image.start > start else image.end
    return end


@dataclass(frozen=True, slots=True, kw_only=True)
class NewSequence:
    """Assigns a sequence to a row of the runner, which keeps its tokens and appends the ones that it samples."""

    row: int
    token_ids: tuple[int, ...]
    num_prompt_tokens: int
    sampling: Sampling
    state_pages: tuple[int, ...] = ()  # A snapshot of recurrent state, to copy into the row before the step runs.
    adapter_slot: int = 0  # The slot of its LoRA adapter, from 1. The base model is 0.
    images: tuple[ImageSpan, ...] = ()  # All of the prompt's, in order, including those in cached pages.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class PackedAdapter:
    """A checked LoRA adapter in host memory, ready to be copied into a slot."""

    digest: str  # Of its files' content.
    rank: int  # The largest of its modules'.
    num_bytes: int
    images: tuple[object, ...]  # A slot's content, for each rank of the worker.
    adapts_tower: bool = False  # It has factors for a vision tower, which are not applied, so it can serve only text.


class AdapterLoad(NamedTuple):
    """Overwrites a slot after all earlier steps, and before the forward pass of the step that carries it."""

    slot: int
    adapter: PackedAdapter


class WindowTable(NamedTuple):
    """A row's pages in its sliding-window layers. Those before `start` have been given back."""

    start: int
    ids: tuple[int, ...]  # `CacheShape.window_pages` of them for each page of tokens.


class StatePlan(NamedTuple):
    """How many positions a row's recurrent state covers before a step and after it. `Kernels.recur` has the rules."""

    stored: int
    commit: int
    save_pages: tuple[int, ...] = ()  # Where to copy the state after the step.


class Chunk(NamedTuple):
    """One sequence's share of a step: compute the positions in [start, end) of its row."""

    row: int
    start: int
    end: int
    pages: tuple[int, ...] | None  # The row's page table, or None if it has not changed.
    samples: bool  # Whether to sample the token at position `end`.
    num_scored: int = 0  # How many prompt tokens need logprobs, beginning at position `start + 1`.
    tail_token_ids: tuple[int, ...] = ()  # The tokens just before `end` that the runner may not have yet.
    # How many positions, counted from the end, are draft tokens to verify. With no tail, the runner drafts them.
    num_drafts: int = 0
    window: WindowTable | None = None  # It comes with `pages`.
    state: StatePlan | None = None  # None stands for a state that goes from `start` to `end`.
    # The row's draft tokens in the steps still in flight. The runner moves the chunk back by those that it rejects.
    max_rejected: int = 0

    @property
    def state_positions(self) -> tuple[int, int]:
        return (self.start, self.end) if self.state is None else (self.state.stored, self.state.commit)

    @property
    def sampled_positions(self) -> range:
        """The position of each draft token, followed by `end` if the chunk samples."""
        return range(self.end - self.num_drafts, self.end + self.samples)


@dataclass(frozen=True, slots=True)
class StepPlan:
    """The input of one forward pass."""

    new_sequences: tuple[NewSequence, ...]
    chunks: tuple[Chunk, ...]
    has_grammar: bool = False  # If set, the runner does not sample until `sample_tokens` gives it the masks.
    # For a runner that runs the draft model itself: the index of a chunk, and the draft model's chunk that catches up
    # with it. That one ends with the chunk's first position if it samples, and then moves back with it.
    draft_chunks: tuple[tuple[int, Chunk], ...] = ()
    adapter_loads: tuple[AdapterLoad, ...] = ()
    # They cover every image position in the chunks. What lies outside the row's chunk is ignored.
    image_embeddings: tuple[ImageEmbeddings, ...] = ()


def without_sampling(plan: StepPlan) -> StepPlan:
    """Return the plan for a pipeline stage other than the last, which computes no logits."""
    chunks = tuple(chunk._replace(samples=False, num_scored=0, num_drafts=0) for chunk in plan.chunks)
    return StepPlan(
        plan.new_sequences, chunks, adapter_loads=plan.adapter_loads, image_embeddings=plan.image_embeddings
    )


class ChunkResult(NamedTuple):
    """The tokens sampled for one chunk. There are several only if draft tokens were accepted."""

    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()
    invalid_logits: bool = False


def verify_drafts(
    chunk: Chunk,
    token_ids: Sequence[int],
    logprobs: Sequence[Logprob],
    prompt_logprobs: tuple[Logprob, ...],
    has_nan: bool,
) -> ChunkResult:
    """Build a chunk's result from the tokens sampled at its `sampled_positions`.

    The first token is always kept. Each later one was sampled on the assumption that the draft tokens before it were
    right, so it is kept only if they match what was sampled. A negative token id means that the logits were invalid.
    A runner that made the drafts has compared them too, and made the tokens after a mismatch negative.
    """
    drafts = chunk.tail_token_ids[len(chunk.tail_token_ids) - chunk.num_drafts :] or token_ids
    count = min(1, len(token_ids))
    while count < len(token_ids) and token_ids[count - 1] == drafts[count - 1] and token_ids[count] >= 0:
        count += 1
    invalid_logits = (
        has_nan or (count > 0 and token_ids[0] < 0) or any(math.isnan(entry.logprob) for entry in prompt_logprobs)
    )
    return ChunkResult(
        token_ids=tuple(token_ids[:count]),
        logprobs=tuple(logprobs[:count]),
        prompt_logprobs=prompt_logprobs,
        invalid_logits=invalid_logits,
    )


# Grammar bitmasks, keyed by (row, sampled position). Token i is allowed if bit i % 8 of byte i // 8 is set.
Masks = Mapping[tuple[int, int], bytes]


@dataclass(frozen=True, slots=True)
class StepResult:
    """The output of one forward pass, with one entry for each of the plan's chunks, in order."""

    chunks: tuple[ChunkResult, ...]


class Runner(Protocol):
    """Runs the model on plans, in the order in which they were launched."""

    @property
    def depth(self) -> int:
        """How many plans may be in flight at once, that is, launched but not yet waited for."""

    def launch(self, plan: StepPlan) -> None:
        """Start a forward pass. This may return before the pass has finished."""

    def sample_tokens(self, masks: Masks) -> None:
        """Sample the newest plan under grammar masks. A plan with `has_grammar` needs this before the next launch."""

    def wait(self) -> StepResult:
        """Wait for the oldest plan in flight, and return its result."""
