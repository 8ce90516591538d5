"""Collects the grammar masks that one step needs before it can sample."""

from collections.abc import Iterable

from trunkline_worker.core.masks import ComputeMasks, MaskRequest
from trunkline_worker.core.scheduling.running import RunningSequence
from trunkline_worker.core.step import Chunk, Masks
from trunkline_worker.core.totals import Totals


def collect_masks(chunks: Iterable[tuple[RunningSequence, Chunk]], compute: ComputeMasks, totals: Totals) -> Masks:
    wanted, requests = [], []
    for running, chunk in chunks:
        if (grammar := running.sequence.grammar) is not None and chunk.samples:
            drafts = chunk.tail_token_ids[len(chunk.tail_token_ids) - chunk.num_drafts :]
            wanted.append((running, chunk))
            requests.append(MaskRequest(grammar, running.sequence.token_ids, drafts))
    masks = {}
    for (running, chunk), known in zip(wanted, compute(requests), strict=True):
        if known is None:  # The step goes on without it. Its token is sampled with no mask, and discarded.
            running.has_late_mask = running.awaits_result = True
            totals.late_masks += 1
            continue
        for index, position in enumerate(chunk.sampled_positions):
            # Where the grammar stopped early, an empty mask rejects the remaining draft tokens.
            masks[chunk.row, position] = known[index] if index < len(known) else bytes(len(known[0]))
    return masks
