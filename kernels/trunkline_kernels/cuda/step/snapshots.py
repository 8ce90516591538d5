"""Copies the recurrent states of many rows to their snapshots' pages, or back, in one launch for each tensor."""

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.primitives import Ints, Longs, advance, i32

PART = 4096  # The 64-bit words of one block.


def copy_snapshots(
    pages: Longs,
    page_words: int,
    states: Longs,
    row_words: int,
    offset: int,
    snapshots: Ints,
    num_pages: int,
    saves: int,
) -> None:
    """snapshots: [snapshots, 1 + num_pages] of a row and its pages. The pages hold the row's words from `offset` on.

    The grid is (snapshots * num_pages, parts of a page).
    """
    which = ptx.divide(ptx.block_x(), num_pages)
    snapshot, index = advance(snapshots, which * (1 + num_pages)), ptx.block_x() - which * num_pages
    page = advance(pages, snapshot[1 + index] * page_words)
    state = advance(states, snapshot[0] * row_words + offset + index * page_words)
    word, end = i32(ptx.block_y() * PART + ptx.thread_index()), min((ptx.block_y() + 1) * PART, page_words)
    while word < end:
        if saves:
            page[word] = state[word]
        else:
            state[word] = page[word]
        word = i32(word + ptx.num_threads())
