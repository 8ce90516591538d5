"""Drafts and verifies tokens on the GPU, so that the host can queue a speculative step before the last one ends.

`last_positions[row]` is the position of the last token that was sampled for a row and kept.
"""

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.primitives import Ints, advance, f32, i32
from trunkline_kernels.cuda.jit.reductions import block_max
from trunkline_kernels.operands import INVALID_TOKEN

MAX_NGRAM = 12


def look_up_drafts(
    chunks: Ints,
    positions: Ints,
    rows: Ints,
    token_ids: Ints,
    token_table: Ints,
    table_width: int,
    last_positions: Ints,
) -> None:
    """Fill in the positions and token ids of decode chunks. A block is a chunk.

    chunks: [chunks, 3] of its first token's index in the batch, its number of drafts, and whether it starts at
    `last_positions` rather than where the batch says. The drafts are what followed the longest earlier occurrence of
    the sequence's last tokens, and the latest of those. Where they reach the sequence's end, they repeat.
    """
    chunk, thread = advance(chunks, 3 * ptx.block_x()), ptx.thread_index()
    first, num_drafts = chunk[0], chunk[1]
    row = rows[first]
    tokens = advance(token_table, row * table_width)
    start = last_positions[row] if chunk[2] else positions[first]

    best_length, best_end, end = 0, start, i32(thread + 1)
    while num_drafts and end <= start:
        length = 0
        while length < min(end, MAX_NGRAM) and tokens[end - 1 - length] == tokens[start - length]:
            length += 1
        if length >= best_length:
            best_length, best_end = length, end
        end = i32(end + ptx.num_threads())
    longest = block_max(f32(best_length))
    source = i32(block_max(f32(best_end) if f32(best_length) == longest else f32(0)))

    if thread <= num_drafts:
        token = tokens[start]
        if thread:
            period = start + 1 - source
            token = tokens[source + thread - 1 - ptx.divide(thread - 1, period) * period]
            tokens[start + thread] = token
        positions[first + thread], token_ids[first + thread] = start + thread, token


def append_tokens(
    indices: Ints,
    positions: Ints,
    rows: Ints,
    token_table: Ints,
    table_width: int,
    last_positions: Ints,
    firsts: Ints,
    num_sequences: int,
    sampled: Ints,
) -> None:
    """Append each sequence's sampled tokens to its row, as far as its drafts were right. A thread is a sequence.

    sampled[i] follows token `indices[i]` of the batch, and a sequence has those from `firsts[sequence]` to the next
    one's. The tokens that are not kept become INVALID_TOKEN.
    """
    sequence = ptx.block_x() * ptx.num_threads() + ptx.thread_index()
    if sequence >= num_sequences:
        return
    own, end = firsts[sequence], firsts[sequence + 1]
    row, position = rows[indices[own]], positions[indices[own]] + 1
    tokens = advance(token_table, row * table_width)
    while own + 1 < end and sampled[own] == tokens[position] and sampled[own + 1] >= 0:
        own, position = own + 1, position + 1
    # A row with invalid logits may run one more step before the scheduler stops it, so it needs a real token.
    tokens[position], last_positions[row] = max(sampled[own], 0), position
    while own + 1 < end:
        own += 1
        sampled[own] = INVALID_TOKEN
