"""Sizes and launches `plan_attention`, once a forward pass for each kind of layer."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from trunkline_kernels.cuda.attention.plan import DECODE_ROWS, INVARIANT_BUDGETS, MAX_SHARING_TOKENS, TASK_SIZE
from trunkline_kernels.cuda.attention.variants import PLAN_ATTENTION, AttentionVariants
from trunkline_kernels.cuda.attention.varlen import Gathering, Kinds
from trunkline_kernels.cuda.jit.compiler import Variant
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.operands import AttentionSpec, ForwardBatch, Spans

UNLIMITED = 1 << 30
_RESERVED_SHARED_BYTES = 1024  # The driver's own, in every block.
_MAX_DECODE_ROWS = 2 * DECODE_ROWS  # A sequence with more query rows for each KV head, in several tokens, is a prefill.
_DECODE_WAVES = 2  # A task may be twice its fair length, so the fair length is half of what would fill the GPU once.
_MAX_SPLITS = 64  # `merge` takes a token's splits one by one, so there are more only if these cannot fill the GPU.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `plan_attention` wrote, and room for the partial results of its tasks."""

    decode_tasks: Tensor
    prefill_tasks: Tensor  # Empty when the batch is too small for any.
    slots: Tensor
    partials: Tensor
    statistics: Tensor
    gathering: Gathering | None  # The sequences that it leaves to torch's kernel.
    users: set[AttentionSpec] = field(default_factory=set)  # The layers that have run on it.


def window_of(spec: AttentionSpec) -> int:
    return min(spec.window or UNLIMITED, UNLIMITED)


class Planner:
    """Every size here is a bound that holds for any batch of the same numbers of tokens and sequences."""

    def __init__(self, launcher: Launcher, variants: AttentionVariants) -> None:
        self._launcher, self._variants = launcher, variants
        self._spans: Spans | None = None
        self._plans: dict[tuple[object, ...], Plan] = {}

    def forget(self) -> None:
        self._spans = None
        self._plans.clear()

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, max_size: int, on_torch: Kinds = Kinds.NONE) -> Plan:
        """Return the plan for the sequences of up to `max_size` tokens. The others' outputs are left alone.

        A pass runs each layer once, so a layer that comes again begins a new pass, whose tensors may have changed.
        """
        if batch.spans is not self._spans:
            self._plans.clear()
            self._spans = batch.spans
        table = 0 if spec.window else batch.page_table.data_ptr()
        key = spec.num_heads, spec.num_kv_heads, window_of(spec), table, max_size, on_torch, batch.lookahead is None
        if key not in self._plans or spec in self._plans[key].users:
            self._plans.pop(key, None)  # Its memory can serve the next.
            self._plans[key] = self._make(spec, batch, max_size, on_torch)
        self._plans[key].users.add(spec)
        return self._plans[key]

    def _make(self, spec: AttentionSpec, batch: ForwardBatch, max_size: int, on_torch: Kinds) -> Plan:
        assert batch.spans is not None
        launcher, variants, is_invariant = self._launcher, self._variants, self._launcher.batch_invariant
        tokens, sequences, width = len(batch.positions), len(batch.spans.starts) - 1, batch.page_table.shape[1]
        group, window = spec.num_heads // spec.num_kv_heads, window_of(spec)
        decode_tokens = max(1, _MAX_DECODE_ROWS // group)
        may_share = not is_invariant and not spec.window
        budgets = (
            max(1, _DECODE_WAVES * self._resident_blocks(variants.decode, 32) // spec.num_kv_heads),
            max(1, self._resident_blocks(variants.prefill, variants.prefill.min_blocks) // spec.num_kv_heads),
        )
        max_splits = min(width, max(_MAX_SPLITS, ceil_div(launcher.gpu.card.num_multiprocessors, spec.num_kv_heads)))
        split_limit, factor = (width, INVARIANT_BUDGETS) if is_invariant else (max_splits, 1)

        # A job that is not split has a task for each tile. Those that are split stay within the budget together.
        few_tokens = min(tokens, sequences * decode_tokens)
        shared_tokens = min(few_tokens, MAX_SHARING_TOKENS) if may_share and sequences > 1 else 0
        decode_jobs = min(tokens, sequences) + min(shared_tokens, sequences) // 2
        prefill_jobs = min(sequences, tokens // (decode_tokens + 1))
        decode_tiles = _most_tiles(decode_jobs, (few_tokens + shared_tokens) * group, DECODE_ROWS)
        prefill_tiles = _most_tiles(prefill_jobs, tokens * group, variants.prefill_rows)
        num_decode, num_prefill = (
            min(tiles + factor * budget, tiles * split_limit)
            for tiles, budget in zip((decode_tiles, prefill_tiles), budgets, strict=True)
        )
        split_rows = factor * (budgets[0] * DECODE_ROWS + budgets[1] * variants.prefill_rows)
        num_slots = split_rows // group + (tokens if is_invariant else 2 * shared_tokens)
        num_slots = min(num_slots, (tokens + shared_tokens) * split_limit)

        new = batch.positions.new_empty
        plan = Plan(
            decode_tasks=new(num_decode, TASK_SIZE),
            prefill_tasks=new(num_prefill, TASK_SIZE),
            slots=new(tokens, 2),
            partials=new(num_slots, spec.output_size, dtype=torch.float32),
            statistics=new(num_slots, spec.num_heads, 2, dtype=torch.float32),
            gathering=Gathering(on_torch, spec, batch) if on_torch else None,
        )
        places = batch.positions, batch.rows, launcher.checked(batch.spans.starts, torch.int32, sequences + 1)
        skipped = plan.gathering.num_pages if plan.gathering else None
        sizes = tokens, sequences, max_size, skipped, batch.page_table if may_share else None, width
        shape = group, window, batch.lookahead, decode_tokens, variants.prefill_rows, variants.prefill_keys
        scratch = new(sequences + 1), new(sequences, 3)
        outputs = plan.decode_tasks, num_decode, plan.prefill_tasks if num_prefill else None, num_prefill, plan.slots
        arguments = *places, *sizes, *shape, *budgets, max_splits, int(is_invariant), *scratch, *outputs
        launcher.launch(PLAN_ATTENTION, (1, 1, 1), arguments, threads=sequences)
        return plan

    def _resident_blocks(self, variant: Variant, most: int) -> int:
        """How many blocks the GPU holds at once, if other limits than shared memory allow `most` a multiprocessor."""
        card = self._launcher.gpu.card
        return card.num_multiprocessors * min(
            most, card.shared_bytes // (variant.shared_bytes + _RESERVED_SHARED_BYTES)
        )


def _most_tiles(num_jobs: int, num_rows: int, tile_rows: int) -> int:
    """Each job's last tile may hold a single row."""
    return num_jobs and num_jobs + (num_rows - num_jobs) // tile_rows
