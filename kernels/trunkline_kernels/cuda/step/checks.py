"""Runs the step kernels on a small batch whose results can be worked out by hand."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trunkline_kernels.cases.common import MismatchError, Setup
from trunkline_kernels.operands import INVALID_TOKEN, ForwardBatch, Scores
from trunkline_kernels.step import Ban, LogitRows, RowTables, Rules, StepKernels, pack_masks

_VOCAB_SIZE = 8
_OUT = -math.inf
_RULES = Rules(
    num_prompt_tokens=3,
    repetition_penalty=2,
    frequency_penalty=0.5,
    presence_penalty=0.25,
    biases=((0, 1.0), (3, -8.0)),
    bans=(Ban(5, until=6), Ban(6, prefix=(2, 3))),
    allowed_mask=bytes([0b01111111]),
)
# Logits of 4 after the prompt 1 2 3, the output 1 2, and then each of the drafts 3 1. The last has a grammar mask.
_EDITED = [
    [5, 1.25, 1.25, -8, 4, _OUT, 4, _OUT],
    [5, 1.25, 1.25, -8.75, 4, 4, _OUT, _OUT],
    [_OUT, 0.75, 1.25, -8.75, 4, 4, 4, _OUT],
]


@dataclass(frozen=True)
class StepCase:
    """It has no reference to compare with, so it raises MismatchError itself."""

    def run(self, setup: Setup) -> Tensor:
        back_end: Any = setup.kernels
        if (kernels := back_end.step_kernels()) is not None:
            for check in (_check_a_speculative_step, _check_scores, _check_snapshots):
                check(kernels, setup.kernels.device)
        return torch.ones(1, 1)


def _expect(name: str, found: Tensor, expected: object) -> None:
    if not torch.allclose(found.cpu().float(), torch.as_tensor(expected).float(), rtol=0, atol=1e-4):
        raise MismatchError(f"{name}: expected {expected}, got {found.tolist()}")


def _check_a_speculative_step(kernels: StepKernels, device: torch.device) -> None:
    def ints(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(device)

    tables = RowTables(
        tokens=ints([[0] * 10, [1, 2, 3, 1, 2, 7, 7, 7, 7, 7]]),
        last_positions=ints([0, 4]),
        rules=ints([_RULES.pack(_VOCAB_SIZE).tolist()] * 2),
        counts=ints([[9] * _VOCAB_SIZE] * 2),
        num_counted=ints([9, 9]),
    )
    batch = ForwardBatch(token_ids=ints([7] * 3), positions=ints([6, 7, 8]), rows=ints([1] * 3), page_table=ints([]))
    kernels.look_up_drafts(ints([0, 2, 1]), batch, tables)
    _expect("look_up_drafts", torch.stack([batch.positions, batch.token_ids]), [[4, 5, 6], [2, 3, 1]])

    rows = LogitRows(batch=batch, indices=ints([0, 1, 2]), firsts=ints([0, 3]))
    kernels.count_tokens(rows, tables, restarts=ints([1]))
    _expect("count_tokens", tables.counts[1], [0, 3, 3, 1, 0, 0, 0, 0])

    logits = torch.full((3, _VOCAB_SIZE), 4.0, device=device)
    masks = ints(pack_masks([bytes([0b11111110])], _VOCAB_SIZE).tolist())
    kernels.edit_logits(logits, rows, tables, masks, ints([-1, -1, 0]))
    _expect("edit_logits", logits, _EDITED)

    kernels.append_tokens(sampled := ints([3, 4, 2]), rows, tables)
    found = torch.cat([sampled, tables.tokens[1, 5:7], tables.last_positions])
    _expect("append_tokens", found, [3, 4, INVALID_TOKEN, 3, 4, 0, 6])


def _check_scores(kernels: StepKernels, device: torch.device) -> None:
    logits = torch.randint(-40, 40, (2, 1100), generator=torch.Generator().manual_seed(0)) / 4  # With many ties.
    placed, token_ids = logits.to(device), torch.tensor([5, 1099], dtype=torch.int32).to(device)
    scores = Scores(placed.new_empty(2), token_ids.new_empty(2, 3), placed.new_empty(2, 3))
    kernels.score(placed, token_ids, scores)
    logprobs = logits.log_softmax(dim=1)
    best = logprobs.sort(dim=1, descending=True, stable=True)
    _expect("score", scores.logprobs, logprobs[[0, 1], [5, 1099]])
    _expect("score", scores.top_ids, best.indices[:, :3])
    _expect("score", scores.top_logprobs, best.values[:, :3])


def _check_snapshots(kernels: StepKernels, device: torch.device) -> None:
    states = torch.arange(20).view(2, 10).to(device)
    tensors = [states.new_zeros(3, words) for words in (2, 3)]
    saved, restored = (torch.tensor([[row, 2, 0]], dtype=torch.int32).to(device) for row in (1, 0))
    kernels.copy_snapshots(tensors, states, saved, saves=True)
    _expect("copy_snapshots", torch.cat(tensors, dim=1), [[12, 13, 17, 18, 19], [0] * 5, [10, 11, 14, 15, 16]])
    kernels.copy_snapshots(tensors, states, restored, saves=False)
    _expect("copy_snapshots", states, [list(range(10, 20))] * 2)
