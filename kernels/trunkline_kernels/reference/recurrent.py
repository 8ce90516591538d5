"""The torch reference's recurrence, one sequence and one token at a time. ../recurrent.py has the formulas."""

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.operands import ForwardBatch
from trunkline_kernels.recurrent import L2_EPS, Recurrence, StateLayer
from trunkline_kernels.reference.attention import find_spans


def recur(x: Tensor, spec: Recurrence, batch: ForwardBatch, cache: StateLayer, out: Tensor) -> None:
    assert batch.state_positions is not None
    spans, capacity, shape = batch.spans or find_spans(batch), cache.pending.shape[1], spec.shape
    rows, state_positions, first = batch.rows.tolist(), batch.state_positions.tolist(), 0
    for size, end in zip(spans.sizes, spans.lengths, strict=True):
        row, start, own = rows[first], end - size, x[first : first + size]
        stored, commit = state_positions[row]
        replayed = cache.pending[row, [position % capacity for position in range(stored, start)]]
        state = cache.state[row] if stored else torch.zeros_like(cache.state[row])
        results, committed = _advance(torch.cat([replayed, own]).float(), spec, state, commit - stored)
        out[first : first + size] = results[start - stored :].view(size, shape.value_size)
        cache.state[row] = committed
        for position in range(max(start, commit), end):
            cache.pending[row, position % capacity] = own[position - start]
        first += size


def _advance(x: Tensor, spec: Recurrence, state: Tensor, num_committed: int) -> tuple[Tensor, Tensor]:
    """Return every token's output, and the state after the first `num_committed`."""
    shape, count = spec.shape, len(x)
    heads, channels = shape.num_value_heads, shape.conv_channels
    history = torch.cat([state[shape.matrix_size :].view(-1, channels), x[:, :channels]])
    mixed = (history.unfold(0, shape.conv_size, 1) * spec.conv_weight.T).sum(dim=-1)
    mixed = functional.silu(mixed if spec.conv_bias is None else mixed + spec.conv_bias)
    queries, keys = (
        part.reshape(count, -1, shape.key_dim).repeat_interleave(heads // shape.num_key_heads, dim=1)
        for part in mixed[:, : 2 * shape.key_size].chunk(2, dim=1)
    )
    values = mixed[:, 2 * shape.key_size :].reshape(count, heads, shape.value_dim)
    steps = functional.softplus(x[:, channels : channels + heads] + spec.step_bias).clamp(*spec.step_limits)
    decays, gains = (-spec.rates * steps).exp(), steps
    if shape.delta_rule:
        queries, keys = (each * (each.square().sum(dim=-1, keepdim=True) + L2_EPS).rsqrt() for each in (queries, keys))
        queries, gains = queries * shape.key_dim**-0.5, x[:, channels + heads :].sigmoid()

    matrices = committed = state[: shape.matrix_size].view(heads, shape.key_dim, shape.value_dim)
    results = torch.empty_like(values)
    for token in range(count):
        matrices = matrices * decays[token, :, None, None]
        update = values[token, :, None]
        if shape.delta_rule:
            update = update - keys[token, :, None] @ matrices
        matrices = matrices + keys[token, :, :, None] @ (update * gains[token, :, None, None])
        results[token] = (queries[token, :, None] @ matrices)[:, 0]
        if token < num_committed:
            committed = matrices
    if spec.skip is not None:
        results += spec.skip[:, None] * values
    conv_inputs = history[num_committed : num_committed + shape.conv_size - 1]
    return results, torch.cat([committed.flatten(), conv_inputs.flatten()])
