"""Each Numba CPU operation against the torch reference, with guard regions around what it writes."""

import math

import pytest
import torch

from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.operations import PAGE_SIZE, Activation, ForwardBatch, Norm, Rotary
from trunkline_kernels.reference import TorchKernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)
GUARD = 64


@pytest.fixture(scope="module")
def cpu(kernel_cache):
    return CpuKernels(3, kernel_cache)


@pytest.fixture(scope="module")
def one_thread(kernel_cache):
    return CpuKernels(1, kernel_cache)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def output_of(operation, *shape):
    memory = torch.full((math.prod(shape) + 2 * GUARD,), math.nan)
    out = memory[GUARD:-GUARD].view(shape)
    operation(out)
    assert memory[:GUARD].isnan().all()
    assert memory[-GUARD:].isnan().all()
    return out


def assert_agree(cpu, operation, *shape, tolerance=1e-5):
    found, expected = (output_of(lambda out, k=k: operation(k, out), *shape) for k in (cpu, REFERENCE))
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 64), (7, 37, 5), (19, 100, 257), (300, 1600, 70)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear(cpu, dtype, rows, inputs, outputs, has_bias):
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs).to(dtype)
    bias = torch.randn(outputs).to(dtype) if has_bias else None
    assert_agree(cpu, lambda k, out: k.linear(x, k.matrix(weight, bias), out), rows, outputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_a_product_is_the_same_in_any_batch_on_any_threads(cpu, one_thread, dtype):
    x, matrix = torch.randn(40, 200), cpu.matrix(torch.randn(150, 200).to(dtype))
    whole = output_of(lambda out: cpu.linear(x, matrix, out), 40, 150)
    for count in range(1, 20):
        part = output_of(lambda out, n=count: one_thread.linear(x[3 : 3 + n], matrix, out), count, 150)
        assert torch.equal(part, whole[3 : 3 + count])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed(cpu, dtype):
    table, ids = torch.randn(77, 21).to(dtype), torch.randperm(77).int()
    assert_agree(cpu, lambda k, out: k.embed(ids, k.matrix(table), out), 77, 21, tolerance=0)


def test_gather(cpu):
    x = torch.randn(9, 21)
    assert_agree(cpu, lambda k, out: k.gather(x, ints([8, 0, 8]), out), 3, 21, tolerance=0)


@pytest.mark.parametrize("width", [5, 48, 577])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("has_delta", [False, True])
def test_norm(cpu, width, has_bias, has_delta):
    x, delta = torch.randn(6, width) + 3, torch.randn(6, width) if has_delta else None
    norm = Norm(torch.randn(width), 0.1, torch.randn(width) if has_bias else None)

    def residual_and_output(kernels, out):
        out[0] = x
        kernels.norm(out[0], delta, norm, out[1])

    assert_agree(cpu, residual_and_output, 2, 6, width)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("spread", [1, 200])
def test_activate(cpu, activation, parts, spread):
    x = torch.randn(5, 83 * parts) * spread
    assert_agree(cpu, lambda k, out: k.activate(x, activation, out), 5, 83, tolerance=1e-6)


class PagedCase:
    """Sequences on shuffled pages, with NaN in every slot that is not written."""

    def __init__(self, lengths, heads, kv_heads, head_dim, dtype, window=None, rotary=None):
        self.shape = kv_heads, head_dim, dtype
        self.width, self.window, self.rotary = heads * head_dim, window, rotary
        self.qkv = [torch.randn(length, (heads + 2 * kv_heads) * head_dim) for length in lengths]
        pages = -(-max(lengths) // PAGE_SIZE)
        self.page_table = torch.randperm(len(lengths) * pages).int().view(len(lengths), pages)

    def run(self, kernels, steps):
        """`steps` lists (row, start, end) spans. Returns every token's output, sequence by sequence."""
        cache = kernels.kv_layer(self.page_table.numel(), *self.shape)
        cache.keys.fill_(math.nan)
        cache.values.fill_(math.nan)
        outputs = [[] for _ in self.qkv]
        for spans in steps:
            qkv = torch.cat([self.qkv[row][start:end] for row, start, end in spans])
            positions = ints([position for _, start, end in spans for position in range(start, end)])
            rows = ints([row for row, start, end in spans for _ in range(start, end)])
            batch = ForwardBatch(positions, positions, rows, self.page_table)
            kernels.store_kv(qkv, self.rotary, batch, cache)
            out = output_of(
                lambda out, q=qkv, b=batch: kernels.attend(q, b, cache, 0.2, self.window, out), len(qkv), self.width
            )
            for row, _, _ in spans:
                outputs[row].append(out[rows == row])
        return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (4, 4, 12), (7, 1, 80), (2, 2, 128)])
@pytest.mark.parametrize("window", [None, 1, 37, 150])
def test_attention(cpu, dtype, heads, kv_heads, head_dim, window):
    lengths = [1, 15, 16, 17, 128, 129, 300]
    case = PagedCase(lengths, heads, kv_heads, head_dim, dtype, window)
    steps = [
        [(row, 0, length - 1) for row, length in enumerate(lengths) if length > 1],
        [(row, length - 1, length) for row, length in enumerate(lengths)],
    ]
    torch.testing.assert_close(case.run(cpu, steps), case.run(REFERENCE, steps), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("head_dim", [12, 64])
@pytest.mark.parametrize("normed", [False, True])
def test_rope(cpu, head_dim, normed):
    angles = torch.rand(40, head_dim // 2) * 6
    norms = [Norm(torch.randn(head_dim), eps) for eps in (0.1, 0.5)] if normed else []
    rotary = Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), *norms)
    case = PagedCase([40, 3], 4, 2, head_dim, torch.float32, rotary=rotary)
    steps = [[(0, 0, 25)], [(1, 0, 3), (0, 25, 40)]]
    torch.testing.assert_close(case.run(cpu, steps), case.run(REFERENCE, steps), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 140])
@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_attention_is_the_same_in_any_chunks_on_any_threads(cpu, one_thread, dtype, window, chunk):
    case = PagedCase([300], 6, 2, 80, dtype, window)
    chunks = [[(0, start, min(start + chunk, 300))] for start in range(0, 300, chunk)]
    assert torch.equal(case.run(cpu, [[(0, 0, 300)]]), case.run(one_thread, chunks))


def test_a_recording_reads_its_tensors_anew_at_each_replay(cpu):
    weight = torch.randn(96, 96) / 10
    matrix, x, y = cpu.matrix(weight), torch.zeros(3, 96), torch.zeros(3, 96)

    def twice():
        cpu.linear(x, matrix, y)
        cpu.linear(y, matrix, x)

    replay = cpu.record(twice)
    for _ in range(300):
        expected = x.normal_() @ weight.T @ weight.T
        replay()
        torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("x", [torch.zeros(2, 9), torch.zeros(2, 8).double(), torch.zeros(8, 2).T])
def test_a_tensor_that_a_kernel_would_misread_is_refused(cpu, x):
    with pytest.raises(ValueError, match=r"expected contiguous torch\.float32 \(2, 8\)"):
        cpu.linear(x, cpu.matrix(torch.zeros(4, 8)), torch.zeros(2, 4))
