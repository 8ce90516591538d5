"""Runs sequences through `Kernels.recur` in random passes, for the tests of both back ends."""

import random

import torch

from trunkline_kernels.cases.recurrent import make_recurrent_batch


def run_whole(setup, spec, cache, x, row):
    """One sequence in one pass. Returns its outputs and its state."""
    out = x.new_empty(len(x), spec.shape.value_size)
    setup.kernels.recur(x, spec, make_recurrent_batch(setup, [(row, 0, 0, len(x), len(x))]), cache, out)
    return out, cache.state[row].clone()


def run_in_pieces(setup, spec, cache, inputs, seed, max_size):
    """Batch the sequences, by row, with random chunks, commits and rejected tokens. Returns their outputs."""
    draw, capacity = random.Random(seed), cache.pending.shape[1]
    progress, outputs = dict.fromkeys(inputs, (0, 0)), {row: [] for row in inputs}
    while progress:
        sequences, parts, kept = [], [], []
        for row in draw.sample(list(progress), len(progress)):
            (stored, start), length = progress.pop(row), len(inputs[row])
            accepted = min(length, start + draw.choice([1, draw.randint(1, max_size)]))
            end = accepted + draw.choice([0, draw.randint(0, min(3, capacity))])
            commit = length if accepted == length else draw.randint(max(stored, end - capacity), accepted)
            sequences.append((row, stored, start, end, commit))
            parts += [
                inputs[row][start:accepted],
                inputs[row].new_full((end - accepted, spec.shape.input_size), torch.nan),
            ]
            kept.append((row, accepted - start, end - start))
            if accepted < length:
                progress[row] = commit, accepted
        out = (x := torch.cat(parts)).new_empty(len(x), spec.shape.value_size)
        setup.kernels.recur(x, spec, make_recurrent_batch(setup, sequences), cache, out)
        for (row, count, _), own in zip(kept, out.split([size for *_, size in kept]), strict=True):
            outputs[row].append(own[:count])
    return {row: torch.cat(pieces) for row, pieces in outputs.items()}


def assert_same_bits_in_any_passes(case, whole, pieces, length, max_size):
    """`whole` and `pieces` are fresh setups. Rejected tokens are NaN, and so is all of the sequence in row 2."""
    (spec, (_, cache)), (own_spec, (_, own_cache)) = ((case.layer(each), case.memory(each)) for each in (whole, pieces))
    inputs = {row: whole.activations(whole.normal(length - row, case.shape.input_size)) for row in (1, 2, 3)}
    inputs[2].fill_(torch.nan)
    found = run_in_pieces(pieces, own_spec, own_cache, inputs, case.capacity, max_size)
    assert found[2].isnan().all()
    for row in (1, 3):
        out, state = run_whole(whole, spec, cache, inputs[row], row=2)
        assert torch.equal(found[row], out)
        assert torch.equal(own_cache.state[row], state)


def assert_a_snapshot_resumes_in_another_row(case, setup):
    spec, (_, cache) = case.layer(setup), case.memory(setup)
    x = setup.activations(setup.normal(8, case.shape.input_size))
    expected, state = run_whole(setup, spec, cache, x, row=1)
    setup.kernels.recur(
        x[:6], spec, make_recurrent_batch(setup, [(1, 0, 0, 6, 5)]), cache, torch.empty_like(expected[:6])
    )
    cache.state[3] = cache.state[1]
    setup.kernels.recur(x[5:], spec, make_recurrent_batch(setup, [(3, 5, 5, 8, 8)]), cache, out := expected[5:] * 0)
    assert torch.equal(out, expected[5:])
    assert torch.equal(cache.state[3], state)
