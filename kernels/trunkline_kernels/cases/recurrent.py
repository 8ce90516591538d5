"""The case table's recurrent layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trunkline_kernels.cases.common import MismatchError, Setup, make_batch
from trunkline_kernels.operands import ForwardBatch
from trunkline_kernels.recurrent import Recurrence, RecurrentShape, StateLayer

Pass = Sequence[tuple[int, int, int, int, int]]  # Each sequence's (row, stored, start, end, commit).
NUM_ROWS = 4

# Prompts beside decodes, replays, commits before and after `start`, rejected tokens, and a ring of 4 that wraps.
_MIXED_PASSES: tuple[Pass, ...] = (
    ((2, 0, 0, 1, 0), (1, 0, 0, 7, 5), (3, 0, 0, 2, 2)),
    ((3, 2, 2, 3, 3), (2, 0, 1, 2, 1), (1, 5, 7, 10, 6)),
    ((1, 6, 9, 10, 10), (2, 1, 2, 3, 1), (3, 3, 3, 4, 4)),
    ((1, 10, 10, 11, 11), (2, 1, 3, 5, 5)),
)
_SHORT_PASSES: tuple[Pass, ...] = (((1, 0, 0, 3, 2),), ((1, 2, 3, 4, 4),))
# Decodes that change places between passes, among tokens of padding.
_PADDING = (0, 0, 0, 1, 1)
_DECODE_PASSES: tuple[Pass, ...] = (
    (_PADDING, (1, 0, 0, 1, 0), _PADDING, (2, 0, 0, 1, 1)),
    ((2, 1, 1, 2, 1), _PADDING, (1, 0, 1, 2, 2), _PADDING),
    ((3, 0, 0, 1, 1), (1, 2, 2, 3, 3), _PADDING, (2, 1, 2, 3, 2)),
)
_LONG_PASSES: tuple[Pass, ...] = (((1, 0, 0, 37, 34),), ((1, 34, 36, 39, 39),))


@dataclass(frozen=True)
class RecurrentCase:
    """Several passes over rows that start as NaN. Kernels lay out the state as they like, so later passes check it."""

    shape: RecurrentShape
    passes: tuple[Pass, ...] = _MIXED_PASSES
    capacity: int = 4

    def layer(self, setup: Setup) -> Recurrence:
        """As in the real models, only Mamba-2 has a bias, a skip and limits."""
        shape, heads, is_mamba = self.shape, self.shape.num_value_heads, not self.shape.delta_rule
        return Recurrence(
            shape=shape,
            conv_weight=setup.place(setup.normal(shape.conv_size, shape.conv_channels) * shape.conv_size**-0.5),
            conv_bias=setup.place(setup.normal(shape.conv_channels) * 0.3) if is_mamba else None,
            rates=setup.place((setup.normal(heads) - 2).exp()),
            step_bias=setup.place(setup.normal(heads) * 0.5),
            skip=setup.place(setup.normal(heads)) if is_mamba else None,
            step_limits=(0.3, 1.5) if is_mamba else (0.0, math.inf),
        )

    def memory(self, setup: Setup) -> tuple[Tensor, StateLayer]:
        """Return the memory that the state's rows are spread over, and the layer's state."""
        size = self.shape.state_size
        memory = setup.place(torch.full((NUM_ROWS, size + -size % 16 + 16), math.nan))
        pending = setup.activations(torch.full((NUM_ROWS, self.capacity, self.shape.input_size), math.nan))
        return memory, StateLayer(state=memory[:, :size], pending=pending)

    def run(self, setup: Setup) -> Tensor:
        spec, (memory, cache) = self.layer(setup), self.memory(setup)
        batches = [make_recurrent_batch(setup, each) for each in self.passes]
        sizes = [len(batch.rows) for batch in batches]
        inputs = [setup.activations(setup.normal(size, self.shape.input_size)) for size in sizes]

        def operation(out: Tensor) -> None:
            for x, batch, own in zip(inputs, batches, out.split_with_sizes(sizes), strict=True):
                setup.kernels.recur(x, spec, batch, cache, own)

        result = setup.output_of(operation, sum(sizes), self.shape.value_size)
        if not memory[:, self.shape.state_size :].isnan().all():
            raise MismatchError("memory between the state's rows was overwritten")
        return result


@dataclass(frozen=True)
class RecurrentReplayCase(RecurrentCase):
    """One recording serves every pass, so each must have as many sequences, of one token."""

    passes: tuple[Pass, ...] = _DECODE_PASSES

    def run(self, setup: Setup) -> Tensor:
        kernels, spec, (_, cache), count = setup.kernels, self.layer(setup), self.memory(setup), len(self.passes[0])
        batch = make_recurrent_batch(setup, [_PADDING] * count)
        x, out = (setup.activations(torch.ones(count, size)) for size in (self.shape.input_size, self.shape.value_size))
        if not kernels.can_capture:
            batch = replace(batch, spans=None)  # The reference records nothing, and finds the lengths each time.
        replay, outputs = kernels.record(lambda: kernels.recur(x, spec, batch, cache, out)), []
        for each in self.passes:
            for name in ("positions", "rows", "state_positions"):
                getattr(batch, name).copy_(getattr(make_recurrent_batch(setup, each), name))
            x.copy_(setup.activations(setup.normal(*x.shape)))
            replay()
            outputs.append(out.float().cpu().clone())
        return torch.cat(outputs)


def cases_for_shape(shape: RecurrentShape) -> list[RecurrentCase]:
    """What checks the kernels that one model's layers use."""
    return [RecurrentCase(shape), RecurrentCase(shape, _LONG_PASSES), RecurrentReplayCase(shape)]


def make_recurrent_batch(setup: Setup, sequences: Pass) -> ForwardBatch:
    state_positions = torch.zeros(NUM_ROWS, 2, dtype=torch.int32)
    for row, stored, _, _, commit in sequences:
        state_positions[row, 0], state_positions[row, 1] = stored, commit
    step = [(row, start, end) for row, _, start, end, _ in sequences]
    batch = make_batch(setup, step, setup.ints([0] * NUM_ROWS)[:, None])
    return replace(batch, state_positions=setup.place(state_positions))


DELTA_NET = RecurrentShape(num_key_heads=1, num_value_heads=3, key_dim=32, value_dim=16, conv_size=4, delta_rule=True)
MAMBA = replace(DELTA_NET, num_key_heads=2, num_value_heads=2, conv_size=3, delta_rule=False)
_ONE_HEAD, _TWO_HEADS = replace(DELTA_NET, num_value_heads=1), replace(MAMBA, num_key_heads=1)
RECURRENT_CASES = (
    RecurrentCase(DELTA_NET),
    RecurrentCase(MAMBA),
    RecurrentReplayCase(DELTA_NET),
    RecurrentCase(replace(_ONE_HEAD, conv_size=2), _LONG_PASSES),
    RecurrentCase(replace(_ONE_HEAD, key_dim=64, value_dim=24, conv_size=6)),
    RecurrentCase(replace(_ONE_HEAD, key_dim=128, value_dim=128), _SHORT_PASSES, capacity=1),
    RecurrentCase(replace(_TWO_HEADS, key_dim=128, value_dim=80), _SHORT_PASSES, capacity=16),
    RecurrentCase(replace(_TWO_HEADS, key_dim=256, value_dim=32), _SHORT_PASSES),
)
