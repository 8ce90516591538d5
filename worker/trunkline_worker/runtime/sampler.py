"""From logits to tokens and log-probabilities."""

import math
import struct
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.operands import SamplingBatch, Scores
from trunkline_kernels.operations import Kernels
from trunkline_worker.core.bad_words import BadWords
from trunkline_worker.core.step import Logprob, Masks, NewSequence, Sampling

Upload = Callable[[Sequence[float], torch.dtype], Tensor]

_GREEDY_TEMPERATURE = 1e-4
_NOISE_INPUT = struct.Struct("<qII")
_RANKED_AT_ONCE = 32  # Rows. Counting takes more memory than their logits.
# For each value of a mask's byte, what is added to the logits of its eight tokens.
_BYTE_BIASES = array("f", [0 if byte >> bit & 1 else -math.inf for byte in range(256) for bit in range(8)])


def noise_key(sampling: Sampling, position: int) -> int:
    """The seed of one position's noise. There is no generator state, so any worker in any batch draws the same."""
    digest = blake2b(_NOISE_INPUT.pack(sampling.seed, sampling.choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def noise_keys(settings: Sequence[Sampling], positions: Sequence[int]) -> NDArray[np.int64]:
    """`noise_key` for a whole batch, in half the time."""
    pack, places = _NOISE_INPUT.pack, zip(settings, positions, strict=True)
    digests = [blake2b(pack(each.seed, each.choice, at), digest_size=8).digest() for each, at in places]
    return np.frombuffer(b"".join(digests), "<i8")


def sampling_columns(targets: Sequence[tuple[NewSequence, int]]) -> Iterator[Sequence[float]]:
    """The values of a SamplingBatch, in the order of its fields."""

    def row(sampling: Sampling, position: int) -> tuple[float, ...]:
        if sampling.temperature <= _GREEDY_TEMPERATURE:
            return 0.0, 0, 1.0, 0.0, 0
        return sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, noise_key(sampling, position)

    return zip(*(row(sequence.sampling, position) for sequence, position in targets), strict=True)


def edits_logits(sampling: Sampling) -> bool:
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    is_restricted = sampling.suppressed_token_ids or sampling.allowed_mask or sampling.banned
    return bool(sampling.logit_bias or is_restricted) or penalties != (1, 0, 0)


def _on_host(values: Sequence[float], dtype: torch.dtype) -> Tensor:
    # torch reads a buffer's elements one by one, and NumPy all at once.
    return torch.tensor(np.asarray(values) if isinstance(values, array | memoryview) else values, dtype=dtype)


def compute_ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    """For each row, the number of logits that are at least as high as its token's."""
    own = logits.gather(1, token_ids.long()[:, None])
    parts = zip(torch.split(logits, _RANKED_AT_ONCE), torch.split(own, _RANKED_AT_ONCE), strict=True)
    return torch.cat([(rows >= least).sum(dim=1, dtype=torch.int32) for rows, least in parts])


def compute_scores(
    score: Callable[[Tensor, Tensor, Scores], None], logits: Tensor, token_ids: Tensor, num_top: int
) -> Scores:
    shape = len(logits), min(num_top, logits.shape[1])
    scores = Scores(logits.new_empty(len(logits)), token_ids.new_empty(shape), logits.new_empty(shape))
    score(logits, token_ids.clamp(min=0), scores)
    return scores


def read_scores(
    token_ids: Tensor, scores: Scores, num_top: Sequence[int], ranks: Tensor | None = None
) -> list[Logprob]:
    """Convert scores that are already on the host."""
    columns = (column.tolist() for column in (token_ids, scores.logprobs, scores.top_ids, scores.top_logprobs))
    rank_column = [0] * len(num_top) if ranks is None else ranks.tolist()
    return [
        Logprob(token, logprob, tuple(zip(top_ids[:count], top[:count], strict=True)), rank)
        for token, logprob, top_ids, top, count, rank in zip(*columns, num_top, rank_column, strict=True)
    ]


class Sampler:
    """On a GPU, `upload` takes values to the device, and only `score` makes the host wait."""

    def __init__(self, kernels: Kernels, token_table: Tensor, upload: Upload = _on_host) -> None:
        self._kernels = kernels
        self._token_table = token_table
        self._upload = upload

    def sample(self, logits: Tensor, targets: Sequence[tuple[NewSequence, int]], masks: Masks | None = None) -> Tensor:
        """Sample each target's token at its position, and append it to the target's row.

        `logits` may be changed, unless some target asks for logprobs.
        """
        settings = [sequence.sampling for sequence, _ in targets]
        has_edits = any(map(edits_logits, settings))
        if (has_edits or masks) and any(each.logprobs is not None for each in settings):
            logits = logits.clone()  # Logprobs must come from the unedited logits.
        if masks:
            places = [(sequence.row, position) for sequence, position in targets]
            self._mask(logits, {index: masks[place] for index, place in enumerate(places) if place in masks})
        if has_edits:
            if allowed := {index: each.allowed_mask for index, each in enumerate(settings) if each.allowed_mask}:
                self._mask(logits, allowed)
            for row_logits, (sequence, position) in zip(logits, targets, strict=True):
                history = self._token_table[sequence.row, :position]
                self._edit(row_logits, sequence.sampling, history, sequence.num_prompt_tokens)

        tensor = self._upload
        temperatures, top_k, top_p, min_p, keys = sampling_columns(targets)
        batch = SamplingBatch(
            temperature=tensor(temperatures, torch.float32),
            top_k=tensor(top_k, torch.int32),
            top_p=tensor(top_p, torch.float32),
            min_p=tensor(min_p, torch.float32),
            noise_key=tensor(keys, torch.int64),
            all_greedy=not any(temperatures),
        )
        tokens = torch.empty(len(targets), dtype=torch.int32, device=logits.device)
        self._kernels.sample(logits, batch, tokens)
        width = self._token_table.shape[1]
        cells = tensor([sequence.row * width + position for sequence, position in targets], torch.int64)
        # A row with invalid logits may run one more step before the scheduler stops it, so it needs a real token.
        self._token_table.put_(cells, tokens.clamp(min=0))
        return tokens

    def score(
        self, logits: Tensor, token_ids: Tensor, num_top: Sequence[int], with_ranks: bool = False
    ) -> list[Logprob]:
        """Each row's logprob at its token, with that row's number of alternatives."""
        ranks = compute_ranks(logits, token_ids) if with_ranks else None
        scores = compute_scores(self._kernels.score, logits, token_ids, max(num_top))
        return read_scores(token_ids, scores, num_top, ranks)

    def _mask(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        width = logits.shape[1]
        size = -(-width // 8)  # A draft model may have more logits than its target's masks cover.
        joined = b"".join(mask[:size].ljust(size, b"\0") for mask in masks.values())
        packed = self._upload(memoryview(joined), torch.uint8).int()
        biases = torch.embedding(self._upload(_BYTE_BIASES, torch.float32).view(256, 8), packed).view(len(masks), -1)
        # With a strided source, index_add_ is fifteen times as slow on a CPU.
        logits.index_add_(0, self._upload(list(masks), torch.int64), biases[:, :width].contiguous())

    def _edit(self, logits: Tensor, sampling: Sampling, history: Tensor, num_prompt_tokens: int) -> None:
        """Apply bias and penalties to one row. Each operation is elementwise, so batching cannot change a bit."""
        if sampling.logit_bias:
            token_ids, biases = zip(*sampling.logit_bias, strict=True)
            logits[self._upload(token_ids, torch.int64)] += self._upload(biases, torch.float32)
        if sampling.suppressed_token_ids and len(history) - num_prompt_tokens < sampling.min_tokens:
            logits.index_fill_(0, self._upload(sampling.suppressed_token_ids, torch.int64), -math.inf)
        if sampling.banned:
            self._ban(logits, sampling.banned, history, num_prompt_tokens)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = logits[history]
            logits[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            output = history[num_prompt_tokens:]
            counts = torch.zeros_like(logits).index_add_(0, output, logits.new_ones(len(output)))[output]
            logits[output] = logits[output] - (counts * sampling.frequency_penalty + sampling.presence_penalty)

    def _ban(self, logits: Tensor, banned: BadWords, history: Tensor, num_prompt_tokens: int) -> None:
        """Mask each word's last token if the output ends with its other tokens. A GPU's host may lack those so far."""
        num_mismatches = logits.new_zeros(len(banned.last_ids))
        if banned.token_ids:
            positions = len(history) - self._upload(banned.distances, torch.int64)
            differs = history[positions.clamp(min=0)] != self._upload(banned.token_ids, torch.int64)
            mismatches = differs | (positions < num_prompt_tokens)
            num_mismatches.index_add_(0, self._upload(banned.words, torch.int64), mismatches.to(logits.dtype))
        # Words may share a last token. Sums of 0 and -inf are the same in any order.
        biases = torch.zeros_like(num_mismatches).masked_fill_(num_mismatches == 0, -math.inf)
        logits.index_add_(0, self._upload(banned.last_ids, torch.int64), biases)
