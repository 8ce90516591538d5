"""Paged causal attention, for prefill and decode alike, reading pages in place.

Keys are [pages, kv_heads, padded_dim, PAGE_SIZE], so that a vector holds one dimension of adjacent positions.
Values are [pages, kv_heads, PAGE_SIZE, padded_dim]: head_dim, padded to whole vectors. Both products are then
sums of outer products in a fixed order. 8-bit pages have scales [pages, kv_heads, 2, PAGE_SIZE], for keys and then
for values.

For the bfloat16 dot product, neighbors along each sum form pairs: keys are [pages, kv_heads, padded_dim / 2, PAGE_SIZE,
2] and values are [pages, kv_heads, PAGE_SIZE / 2, padded_dim, 2]. Queries and weights are then rounded to bfloat16 too.
int16 pages have both the pairs and the scales. Latent pages have only keys, which all heads share.

The online softmax advances in blocks fixed by absolute position, and a masked position adds an exact zero. A query's
result therefore does not depend on which other queries share its task, so sequences with a common prefix can share
a task and read the prefix's pages once.
"""

from collections.abc import Callable

from trunkline_kernels.cpu import attention_spec as word
from trunkline_kernels.cpu.attention import block as attention_block
from trunkline_kernels.cpu.attention import fixed_point_attention, latent_attention, softmax
from trunkline_kernels.cpu.attention.block import BLOCK, BLOCK_PAGES, LOG2_E
from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import values_per_element
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import as_longs, float_from_bits, floats_at, is_null, load, splat, store
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs, Stored
from trunkline_kernels.cpu.jit.vectors import prefetch_floats, store_up_to
from trunkline_kernels.operands import PAGE_SIZE

_QUERIES_PER_TASK = 96
_TOKENS_AHEAD = 3  # How early a query is fetched.
_BLOCK_FLOATS = 4 * BLOCK_PAGES  # Room for two lists of a block's pages, as int64.


def padded_head_dim(head_dim: int) -> int:
    return -(-head_dim // LANES) * LANES


def tokens_per_task(group: int) -> int:
    return max(1, _QUERIES_PER_TASK // group)


def sequences_per_task(group: int, num_tasks: int, num_threads: int) -> int:
    """How many decoding sequences may share a task. Few enough that every thread gets work if all share a prefix."""
    return max(1, min(tokens_per_task(group), 8, num_tasks // (2 * num_threads)))


def scratch_floats(group: int, padded_dim: int, is_latent: bool) -> int:
    num_queries, query_floats = tokens_per_task(group) * group, 2 * padded_dim + BLOCK + softmax.STATE_FLOATS
    spare = latent_attention.spare_floats(num_queries) if is_latent else fixed_point_attention.SPARE_FLOATS
    return _BLOCK_FLOATS + num_queries * query_floats + spare


@helper
def _list_next_pages(own: Ints, block: int, latest: int, following: Ints, table_width: int, out: Longs) -> None:
    """List the pages that this thread will probably read after a block: the rest of its own, then the next task's."""
    num_own = latest // PAGE_SIZE + 1
    for i in range(BLOCK_PAGES):
        index = block // PAGE_SIZE + min(BLOCK_PAGES, num_own) + i
        out[i] = own[index] if index < num_own else following[min(index - num_own, table_width - 1)]


@helper
def _shares_block(token: int, block: int, positions: Ints, rows: Ints, page_table: Ints, table_width: int) -> bool:
    """Whether a token reads the same pages in this block of positions as the token before it."""
    if rows[token] == rows[token - 1]:
        return True
    if min(positions[token - 1], positions[token]) < block + BLOCK:
        return False
    own, other = page_table + rows[token] * table_width, page_table + rows[token - 1] * table_width
    index = block // PAGE_SIZE
    while index < (block + BLOCK) // PAGE_SIZE and own[index] == other[index]:
        index += 1
    return index == (block + BLOCK) // PAGE_SIZE


@helper
def _joins_run(token: int, run_length: int, max_sequences: int, places: tuple[Ints, Ints, Ints, int], end: int) -> bool:
    """Whether a token shares the previous one's task: both are in one sequence, or both decode from one prefix."""
    positions, rows = places[:2]
    if token == 0 or token == end:
        return False
    if rows[token] == rows[token - 1]:
        return bool(positions[token] % run_length != 0)
    in_chunk = (token > 1 and rows[token - 2] == rows[token - 1]) or (
        token + 1 < end and rows[token + 1] == rows[token]
    )
    return not in_chunk and token % max_sequences != 0 and _shares_block(token, 0, *places)


def _over_blocks(
    load_query: Callable[..., None], attend_block: Callable[..., None], is_latent: bool = False
) -> Callable[..., None]:
    """Build the kernel from the two parts that depend on how the pages are multiplied."""

    def attend(
        task: int,
        scratch: Floats,
        qkv: Floats,
        positions: Ints,
        rows: Ints,
        page_table: Ints,
        table_width: int,
        keys: Stored,
        values: Stored,
        scales: Floats,
        spec: Longs,
        num_tokens: int,
        run_length: int,
        max_sequences: int,
        out: Floats,
        lookahead: Ints,
    ) -> None:
        """out: [tokens, heads, value_dim]. A task is one KV head for a run of up to `run_length` tokens.

        There is a task for every token, so that their number does not depend on what the batch holds. Those that do
        not begin a run return at once.
        """
        num_heads, num_kv_heads = spec[word.NUM_HEADS], spec[word.NUM_KV_HEADS]
        head_dim, padded_dim, window = spec[word.HEAD_DIM], spec[word.PADDED_DIM], spec[word.WINDOW]
        value_dim = spec[word.VALUE_DIM]
        kv_head = task // num_tokens
        token = task % num_tokens
        places = (positions, rows, page_table, table_width)
        if _joins_run(token, run_length, max_sequences, places, num_tokens):
            return
        count, earliest, latest = 1, positions[token], positions[token]
        while _joins_run(token + count, run_length, max_sequences, places, num_tokens):
            earliest, latest = min(earliest, positions[token + count]), max(latest, positions[token + count])
            count += 1
        if not is_null(lookahead):
            latest += lookahead[token + count - 1]

        group = num_heads // num_kv_heads
        num_queries = count * group
        offsets, next_pages = as_longs(scratch), as_longs(scratch) + BLOCK_PAGES
        queries = scratch + _BLOCK_FLOATS
        outputs = queries + num_queries * padded_dim
        scores = outputs + num_queries * padded_dim
        states = scores + num_queries * BLOCK
        spare = states + num_queries * softmax.STATE_FLOATS
        scale, sinks = float_from_bits(spec[word.SCALE]), floats_at(spec[word.SINKS])
        score_unit = LOG2_E if values_per_element(keys) == 2 else 1.0
        input_stride, first_head = spec[word.NUM_INPUT_HEADS] * head_dim, kv_head * group
        for index in range(count):
            heads = qkv + ((token + index) * input_stride + first_head * head_dim)
            prefetch_floats(heads + _TOKENS_AHEAD * input_stride, group * head_dim)
            prefetch_floats(out + ((token + index) * num_heads + first_head) * value_dim, group * value_dim)
            for head in range(group):
                query = index * group + head
                state = states + query * softmax.STATE_FLOATS
                softmax.reset(state)
                if not is_null(sinks):
                    softmax.add_sink(state, sinks[first_head + head] * score_unit)
                load_query(keys, heads + head * head_dim, head_dim, scale, queries + query * padded_dim, state)
        for i in range(0, num_queries * padded_dim, LANES):
            store(outputs + i, splat(0.0))

        stored_head = 0 if is_latent else kv_head
        head_start = stored_head * PAGE_SIZE * padded_dim // values_per_element(keys)
        head_scales = scales if is_null(scales) else scales + stored_head * 2 * PAGE_SIZE
        cache = (keys + head_start, values + head_start, head_scales, num_kv_heads, head_dim, padded_dim, value_dim)
        following = page_table + rows[min(token + count, num_tokens - 1)] * table_width
        for block in range(max(0, earliest + 1 - window) // BLOCK * BLOCK, latest + 1, BLOCK):
            start = 0
            while start < count:
                stop = start + 1
                while stop < count and _shares_block(token + stop, block, *places):
                    stop += 1
                last, query = token + stop - 1, start * group
                pages = page_table + rows[last] * table_width
                _list_next_pages(pages, block, positions[last], following, table_width, next_pages)
                state = states + query * softmax.STATE_FLOATS
                work = (queries + query * padded_dim, outputs + query * padded_dim, state, scores, offsets, spare)
                own = positions + (token + start), lookahead if is_null(lookahead) else lookahead + (token + start)
                block_pages = pages + block // PAGE_SIZE
                attend_block(own, stop - start, group, block, window, block_pages, next_pages, work, cache)
                start = stop

        for index in range(count):
            heads = out + ((token + index) * num_heads + first_head) * value_dim
            for head in range(group):
                query = index * group + head
                output, total = (
                    outputs + query * padded_dim,
                    softmax.total_weight(states + query * softmax.STATE_FLOATS),
                )
                for d in range(0, value_dim, LANES):
                    store_up_to(heads + (head * value_dim + d), value_dim - d, load(output + d) / total)

    if is_latent:  # Compiled code is cached under the name.
        attend.__name__ = attend.__qualname__ = "attend_latent"
    return attend


attend = _over_blocks(attention_block.load_query, attention_block.attend_block)
attend_in_int16 = _over_blocks(fixed_point_attention.load_query, fixed_point_attention.attend_block)
attend_latent = _over_blocks(attention_block.load_query, latent_attention.attend_block, is_latent=True)
