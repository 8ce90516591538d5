"""Each Numba CPU operation against the torch reference, with guard regions around what it writes."""

import pytest
import torch

from trunkline_kernels.cases import common as cases
from trunkline_kernels.cases.attention import ATTENTION_CASES, ROTARY_CASES, PagedCase
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.operands import Activation, AttentionSpec
from trunkline_kernels.reference.backend import TorchKernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)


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
    return Setup(REFERENCE, torch.float32).output_of(operation, *shape)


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


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(
    ("rows", "inputs", "width", "parts"), [(1, 64, 64, 2), (300, 1601, 96, 2), (5, 9, 7, 2), (5, 9, 64, 1)]
)
def test_a_product_with_its_activation_has_the_bits_of_the_two_apart(cpu, activation, rows, inputs, width, parts):
    x, matrix = (
        torch.randn(rows, inputs),
        cpu.matrix(torch.randn(parts * width, inputs) / 9, torch.randn(parts * width)),
    )
    product = output_of(lambda out: cpu.linear(x, matrix, out), rows, parts * width)
    apart = output_of(lambda out: cpu.activate(product, activation, out), rows, width)
    scratch = torch.empty_like(product)
    assert torch.equal(
        output_of(lambda out: cpu.activated_linear(x, matrix, activation, scratch, out), rows, width), apart
    )


def test_gather(cpu):
    x = torch.randn(9, 21)
    assert_agree(cpu, lambda k, out: k.gather(x, ints([8, 0, 8]), out), 3, 21, tolerance=0)


def run_both(cpu, case, kv_dtype=torch.float32):
    return [case.run(Setup(kernels, torch.float32, kv_dtype)) for kernels in (cpu, REFERENCE)]


@pytest.mark.parametrize("case", [*cases.NORM_CASES, *cases.ELEMENTWISE_CASES], ids=str)
def test_norms_gates_and_caps(cpu, case):
    found, expected = run_both(cpu, case)
    assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_a_cap_does_not_hide_an_overflow(cpu):
    for kernels in (cpu, REFERENCE):
        kernels.soft_cap(x := torch.tensor([[torch.inf, -torch.inf, torch.nan, 1e30]]), 30.0)
        assert x.nan_to_num(0).tolist() == [[0, 0, 0, 30]]


@pytest.mark.parametrize("case", cases.ACTIVATE_CASES, ids=str)
def test_activate(cpu, case):
    found, expected = run_both(cpu, case)
    assert (found - expected).abs().max() <= 1e-6 * expected.abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", ATTENTION_CASES, ids=str)
def test_attention(cpu, dtype, case):
    exact = TorchKernels(torch.device("cpu"), torch.float64)  # In float32, its own error would use up the tolerance.
    found, expected = (case.run(Setup(kernels, torch.float32, dtype)) for kernels in (cpu, exact))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", ROTARY_CASES, ids=str)
def test_rope(cpu, case):
    torch.testing.assert_close(*run_both(cpu, case), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("case", cases.SAMPLE_CASES, ids=str)
def test_sample(cpu, case):
    assert torch.equal(*run_both(cpu, case))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 140])
@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_attention_is_the_same_in_any_chunks_on_any_threads(cpu, one_thread, dtype, window, chunk):
    case = PagedCase(heads=6, kv_heads=2, head_dim=80, window=window, lengths=(300,))
    chunks = [[(0, start, min(start + chunk, 300))] for start in range(0, 300, chunk)]
    whole = case.run(Setup(cpu, torch.float32, dtype), [[(0, 0, 300)]])
    assert torch.equal(whole, case.run(Setup(one_thread, torch.float32, dtype), chunks))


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("window", [None, 200])
def test_sequences_that_share_pages_get_the_same_bits_together_as_alone(cpu, dtype, window):
    shared_pages = [0, 30, 30, 17, 8, 7, 16, 30, 30, 30, 24, 30, 9, 30]
    table = torch.arange(40 * len(shared_pages)).view(-1, 40).int()
    for row, count in enumerate(shared_pages):
        table[row, :count] = table[0, :count]
    setup, cache = Setup(cpu, torch.float32), cpu.kv_layer(table.numel(), 2, 64, dtype)
    spec = AttentionSpec(num_heads=6, num_kv_heads=2, head_dim=64, scale=0.1, window=window)
    for row in range(len(table)):
        cpu.store_kv(torch.randn(640, 640), spec, cases.make_batch(setup, [(row, 0, 640)], table), cache)
    step = [(row, start, start + (5 if row == 8 else 1)) for row in range(len(table)) for start in [630 - 37 * row]]
    queries = [torch.randn(end - start, 640) for _, start, end in step]

    def attend(spans, qkv):
        batch = cases.make_batch(setup, spans, table)
        return output_of(lambda out: cpu.attend(qkv, spec, batch, cache, out), len(qkv), 384)

    alone = [attend([span], qkv) for span, qkv in zip(step, queries, strict=True)]
    assert torch.equal(attend(step, torch.cat(queries)), torch.cat(alone))
