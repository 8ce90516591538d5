"""How the planning kernel divides attention, and that the tasks which it lists give the reference's outputs."""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.gpu.check_operations import H100, make_kernels
from tests.support import CACHE_DIR
from tests.support.ptx.machine import Order
from tests.support.stand_in.gpu import SMALL_CARD, StandInGpu
from trunkline_kernels.cases.common import Setup, make_batch
from trunkline_kernels.cases.contexts import ContextCase, pad_batch
from trunkline_kernels.cuda.attention.plan import BEGIN, DECODE_ROWS, END, NUM_ROWS, SEGMENT
from trunkline_kernels.cuda.attention.planner import UNLIMITED, Planner
from trunkline_kernels.cuda.attention.variants import attention_variants
from trunkline_kernels.cuda.checks import compare
from trunkline_kernels.cuda.launcher import Launcher
from trunkline_kernels.reference.backend import TorchKernels

LLAMA_8B = ContextCase(heads=32, kv_heads=8, head_dim=128)
SMALL = ContextCase(heads=4, kv_heads=1, head_dim=64)


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


def plan_of(case, card=H100, padding=(0, 0), order=Order.FORWARD):
    """The plan alone, which needs no keys."""
    gpu, setup = StandInGpu(card=card, order=order), Setup(TorchKernels(torch.device("cpu"), torch.float32), torch.half)
    launcher = Launcher(gpu, torch.bfloat16, CACHE_DIR / "kernels", batch_invariant=case.is_invariant)
    variants = attention_variants(torch.bfloat16, case.head_dim, is_invariant=case.is_invariant)
    batch = pad_batch(make_batch(setup, case.step, case.page_table(setup)[0]), *padding)
    return Planner(launcher, variants).plan(case.spec(setup), batch, UNLIMITED), batch, variants


def task_lengths(case):
    """The keys that each task of `decode` reads, and each of `prefill`."""
    plan = plan_of(case)[0]
    lists = plan.decode_tasks, plan.prefill_tasks
    return [(tasks[:, END] - tasks[:, BEGIN])[tasks[:, NUM_ROWS] > 0].tolist() for tasks in lists]


@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.parametrize("size", [1, 5, 32])
def test_a_short_chunk_after_a_long_prefix_gives_every_multiprocessor_work(size, is_invariant, capsys):
    case = replace(LLAMA_8B, contexts=((32_768, size, 0),), is_invariant=is_invariant)
    lengths = [length for lengths in task_lengths(case) for length in lengths if length]
    with capsys.disabled():
        mode, blocks = ", batch-invariant" * is_invariant, len(lengths) * case.kv_heads
        print(f"\nattention, {size} after 32,768 tokens{mode}: {blocks} blocks of at most {max(lengths)} keys", end="")
    assert blocks >= H100.num_multiprocessors
    assert max(lengths) <= 1024


def test_one_kv_head_is_split_over_every_multiprocessor_and_merged():
    case = replace(SMALL, contexts=((32_768, 32, 0),))
    assert len(task_lengths(case)[1]) == H100.num_multiprocessors
    assert compare(make_kernels(StandInGpu(card=H100)), case) <= 0.5


def test_a_long_sequence_in_a_full_batch_gets_splits_for_its_length():
    lengths, _ = task_lengths(replace(LLAMA_8B, contexts=(*[(999, 1, 0)] * 255, (32_767, 1, 0))))
    assert (sum(lengths), max(lengths)) == (255 * 1000 + 32_768, 1000)


def test_a_long_prompt_is_not_split():
    decodes, prefills = task_lengths(replace(LLAMA_8B, contexts=((0, 4096, 0),)))
    assert (decodes, prefills) == ([], list(range(4096, 0, -32)))


def test_a_shared_prefix_is_read_once_for_each_tile_of_rows():
    """All share a system prompt, which must not keep each half from sharing its own document."""
    halves = [(8192 + 99, 1, 8192 if index % 32 else 256 * bool(index)) for index in range(64)]
    decodes, prefills = task_lengths(replace(LLAMA_8B, contexts=tuple(halves)))
    assert (sum(decodes), sum(prefills)) == (64 * 100, 2 * 8192)


def random_case(rng):
    contexts, cached = [], 0
    for _ in range(rng.choice([1, 3, 12, 40, 300])):
        shared = rng.choice([0, cached, cached, cached, cached // 2])
        cached = min(shared + rng.choice([0, 0, 7, 300, 5000]), 6000)
        contexts.append((cached, rng.choice([1, 1, 1, 1, 2, 5, 9, 70]), shared))
    heads, kv_heads = rng.choice([(1, 1), (8, 2), (7, 1), (40, 1)])
    window, is_invariant = rng.choice([None, None, None, 1, 700]), rng.random() < 0.4
    return replace(SMALL, heads=heads, kv_heads=kv_heads, window=window, contexts=contexts, is_invariant=is_invariant)


@pytest.mark.parametrize("seed", range(24))
def test_every_row_reads_each_of_its_keys_once_and_has_slots_of_its_own(seed):
    rng = random.Random(seed)
    case, padding = random_case(rng), (rng.choice([0, 9]), rng.choice([0, 5]))
    plan, batch, variants = plan_of(case, rng.choice([SMALL_CARD, H100]), padding, rng.choice(list(Order)))
    group, positions, rows = case.heads // case.kv_heads, batch.positions.tolist(), batch.rows.tolist()
    splits, table = defaultdict(dict), batch.page_table.tolist()
    for tasks, tile_rows in ((plan.decode_tasks, DECODE_ROWS), (plan.prefill_tasks, variants.prefill_rows)):
        for num_rows, first_row, first_token, _, table_row, begin, end, split in tasks.tolist():
            own = range(first_row, min(first_row + tile_rows, num_rows)) if num_rows else ()
            for token, head in (divmod(first_token * group + row, group) for row in own):
                if head in (0, group - 1):
                    assert splits[token, head].setdefault(split, found := (begin, end)) is found
                    pages = slice(begin // 16, end // 16)
                    assert rows[token] == table_row or table[rows[token]][pages] == table[table_row][pages]

    num_real, slots = len(positions) - padding[0], plan.slots.tolist()
    assert splits.keys() == {(token, head) for token in range(num_real) for head in (0, group - 1)}
    assert [count for _, count in slots[num_real:]] == [0] * padding[0]
    for (token, _), found in splits.items():
        ranges = [found[split] for split in range(slots[token][1])]
        assert len(ranges) == len(found)
        assert all(left[1] == right[0] for left, right in pairwise(ranges))
        assert ranges[0][0] <= max(0, positions[token] + 1 - (case.window or UNLIMITED))
        assert ranges[-1][1] > positions[token]
        if case.is_invariant:
            assert all(begin // SEGMENT == (end - 1) // SEGMENT for begin, end in ranges[1:] if begin < end)
    used = [first + i for first, count in slots[:num_real] if count > 1 or case.is_invariant for i in range(count)]
    assert sorted(used) == list(range(len(used)))
    assert len(used) <= len(plan.partials)


@pytest.mark.parametrize(
    ("case", "kv_dtype"),
    [
        (replace(SMALL, heads=8, kv_heads=2, has_sinks=True), None),
        (replace(SMALL, heads=1), torch.int8),  # So few rows that `decode` takes the shared prefix.
        (replace(SMALL, window=300, has_sinks=True), None),
        (replace(SMALL, heads=20, head_dim=48, latent_rank=32, contexts=((4100, 1, 0), *[(4096, 1, 4096)] * 2)), None),
    ],
)
def test_split_and_shared_contexts_match_the_reference(case, kv_dtype):
    gpu = StandInGpu(card=replace(SMALL_CARD, num_multiprocessors=8), order=Order.SHUFFLED)
    assert compare(make_kernels(gpu), case, kv_dtype) <= 0.5


def test_one_graph_serves_any_batch_of_its_size_and_plans_once_for_all_layers():
    gpu, case = StandInGpu(), replace(SMALL, contexts=((200, 20, 0), (70, 3, 0), (0, 12, 0)))
    setup = Setup(kernels := make_kernels(gpu), torch.bfloat16)
    (table, num_pages), specs = case.page_table(setup), [case.spec(setup) for _ in range(3)]
    cache = kernels.kv_layer(num_pages, 1, 64, torch.bfloat16)
    for pages in (cache.keys, cache.values):
        pages.copy_(setup.normal(*pages.shape))
    qkv, out = setup.activations(setup.normal(24, 6 * 64)), torch.zeros(3, 24, 4 * 64).bfloat16()
    batch = pad_batch(make_batch(setup, [(0, 0, 1)], table), 23, 3)

    def layers():
        for spec, own in zip(specs, out, strict=True):
            kernels.attend(qkv, spec, batch, cache, own)

    replay = kernels.record(layers)
    for step in ([(0, 200, 220), (1, 70, 73)], [(1, 72, 73), (0, 9, 10), (2, 11, 12)], [(2, 0, 12), (0, 100, 112)]):
        plain = make_batch(setup, step, table)
        count = len(plain.rows)
        padded = pad_batch(plain, 24 - count, 4 - len(step))
        for name in ("positions", "rows"):
            getattr(batch, name).copy_(getattr(padded, name))
        batch.spans.starts.copy_(padded.spans.starts)
        out.fill_(torch.nan)
        gpu.counts.clear()
        replay()
        assert gpu.counts == {"replays": 1, "plan_attention": 1, "decode": 3, "prefill": 3, "merge": 3}
        expected = torch.zeros(24, 4 * 64)
        TorchKernels(gpu.device, torch.float32).attend(qkv[:count].float(), specs[0], plain, cache, expected[:count])
        torch.testing.assert_close(out.float(), expected.expand(3, -1, -1), atol=0.03, rtol=0)


def test_a_batch_whose_tensors_changed_is_planned_again():
    setup = Setup(kernels := make_kernels(gpu := StandInGpu()), torch.bfloat16)
    spec, cache = SMALL.spec(setup), kernels.kv_layer(1, 1, 64, torch.bfloat16)
    cache.keys.zero_()
    cache.values.copy_(torch.arange(16.0).view(1, 16, 1, 1))
    batch, out = make_batch(setup, [(0, 2, 3)], setup.ints([0]).view(1, 1)), torch.zeros(1, 256).bfloat16()
    for position in (2, 6):
        batch.positions.fill_(position)
        kernels.attend(torch.zeros(1, 384).bfloat16(), spec, batch, cache, out)
        assert out.unique().tolist() == [position / 2]
    assert gpu.counts["prefill"] == 0
