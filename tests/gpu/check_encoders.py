"""The encoder kernels: assembled, interpreted against the reference, and under tiny models on the stand-in GPU."""

import logging
from functools import partial

import pytest
import torch

from tests.gpu.check_compiled import TENSOR_CORES, faults
from tests.gpu.resources import ARCHITECTURES, inspect
from tests.support import encoders
from tests.support.encoders import SEQUENCE, STATES, TOKENS
from tests.support.ptx.machine import Order
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu, driver_of
from trunkline_kernels.cuda.encoder.backend import CudaEncoderKernels, encoder_variants
from trunkline_kernels.cuda.jit.compiler import Compiler
from trunkline_kernels.encoder import cases
from trunkline_worker.oneshot.encoder import gpu as gpu_encoder
from trunkline_worker.startup.device import encoder_kernels

pytestmark = pytest.mark.xdist_group("families")  # One process imports transformers' models.

SHAPES = [(torch.float16, 32, Order.SHUFFLED), (torch.bfloat16, 128, Order.FORWARD)]


@pytest.mark.parametrize(("dtype", "head_dim", "order"), SHAPES)
def test_the_kernels_assemble_without_spills_and_match_the_reference(kernel_cache, dtype, head_dim, order):
    for variant in (variants := encoder_variants(dtype, head_dim)):
        ptx = Compiler(kernel_cache).ptx(variant)
        assert [faults(variant, ptx, architecture) for architecture in ARCHITECTURES] == [set()] * len(ARCHITECTURES)
    opcodes = inspect(Compiler(kernel_cache).ptx(variants.attention), 90).opcodes
    assert TENSOR_CORES[variants.attention.half].replace("\\", "") in opcodes
    kernels = CudaEncoderKernels(StandInGpu(order=order), dtype, kernel_cache, head_dim)
    for case in cases.cases_for(head_dim):
        cases.compare(kernels, case)


def load_on(gpu, folder, cache_dir, loader=STATES, **options):
    open_kernels = partial(encoder_kernels.open_encoder_kernels, driver_of(gpu), 0, cache_dir)
    return encoders.load(folder, loader, device=DEVICE, open_gpu_kernels=open_kernels, **options)


@pytest.mark.parametrize(
    ("family", "loader", "quantization"),
    [("bert", SEQUENCE, "int8"), ("mpnet", STATES, ""), ("modernbert", TOKENS, "")],
)
def test_a_model_matches_transformers_in_a_graph_and_outside_one(
    tmp_path, kernel_cache, monkeypatch, family, loader, quantization
):
    monkeypatch.setattr(encoder_kernels, "_find_mismatch", lambda *_: "")
    monkeypatch.setattr(gpu_encoder, "GRAPH_TOKENS", (16,))
    monkeypatch.setattr(gpu_encoder, "_PASS_TOKENS", 24)
    model, gpu = encoders.save(tmp_path, family, loader, width=64, inner=64), StandInGpu(DEVICE)
    texts = encoders.random_texts(3, 13, 6, 9)  # 13 and 9 are launched, and 6 and 3 replay the graph.
    with PretendDevice():
        encoder = load_on(gpu, tmp_path, kernel_cache, loader, quantization=quantization)
        found = encoders.outputs_of(encoder, texts)
    assert (gpu.counts["captures"], gpu.counts["replays"], gpu.counts["attend_bidirectional"]) == (1, 1, 6)
    assert encoders.lowest_cosine(found, encoders.reference_outputs(model, texts)) > (0.995 if quantization else 0.9995)


def without_exponentials(binary):
    return binary.ptx.replace("ex2.approx", "rcp.approx") if binary.entry == "attend_bidirectional" else binary.ptx


def test_a_failed_self_check_leaves_the_model_on_transformers_and_is_remembered(
    tmp_path, kernel_cache, monkeypatch, caplog
):
    checks = []
    monkeypatch.setattr(encoder_kernels, "call_isolated", lambda check, _: checks.append(check) or check())
    encoders.save(tmp_path, width=64)
    good, bad = StandInGpu(), StandInGpu(edit=without_exponentials)
    bad.driver_version = lambda: 1
    assert encoder_kernels._compare(driver_of(good), 0, kernel_cache, 32, encoder_kernels.Precision(torch.half)) == ""
    for path in Compiler(kernel_cache).cache.folder.glob("encoder-check-*"):
        path.unlink()
    with caplog.at_level(logging.ERROR):
        assert [load_on(bad, tmp_path, kernel_cache) for _ in range(2)] == [None, None]
    assert caplog.text.count("found a mismatch in BidirectionalCase") == 2
    assert len(checks) == 1
