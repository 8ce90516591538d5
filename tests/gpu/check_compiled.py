"""Every kernel, assembled for every architecture."""

import re
import shutil
from functools import partial

import pytest
import torch

from tests.gpu.resources import ARCHITECTURES, inspect, resident_warps, table_row
from tests.support import ROOT
from trunkline_kernels.cuda.attention.variants import attention_variants
from trunkline_kernels.cuda.jit import compiler, primitives
from trunkline_kernels.cuda.jit.compiler import Compiler, Variant
from trunkline_kernels.cuda.jit.primitives import Floats, Ints
from trunkline_kernels.cuda.variants import every_variant

ATTENTION = (r"LDGSTS.*\.128", r"LDSM\.16\.M88\.4", r"LDSM\.16\.MT88\.4")
VECTORS = (r"LDG.*\.128", r"STG.*\.128")
PRODUCTS = ("quantized_linear", "expert_linear", "linear", "grouped_linear")
REQUIRED = dict.fromkeys(("norm", "activate", "soft_cap", "store_kv", "store_latent"), VECTORS)
REQUIRED |= {"decode": ATTENTION, "prefill": ATTENTION}
REQUIRED |= dict.fromkeys(PRODUCTS, VECTORS[:1]) | {"dequantize": VECTORS, "combine": VECTORS}
REQUIRED |= dict.fromkeys(("linear", "grouped_linear"), (r"LDGSTS.*\.128", r"LDS\.128")) | {"add_splits": VECTORS}
TENSOR_CORES = {"bf16": r"HMMA\.16816\.F32\.BF16", "f16": r"HMMA\.16816\.F32"}


def faults(variant, ptx, architecture):
    assembled, required = inspect(ptx, architecture), REQUIRED.get(variant.kernel.__name__, ())
    if required is ATTENTION or variant.kernel.__name__ in PRODUCTS:
        required += (TENSOR_CORES[variant.half],)
    found = {f"no {pattern}" for pattern in required if not any(re.fullmatch(pattern, op) for op in assembled.opcodes)}
    if assembled.local_bytes:
        found.add("local memory")
    if ".f64" in ptx or any(re.match(r"D(ADD|MUL|FMA|SETP)|.*F64", opcode) for opcode in assembled.opcodes):
        found.add("float64")
    if resident_warps(variant, assembled.registers, architecture) == 0:
        found.add("does not fit")
    return found


@pytest.mark.parametrize("variant", every_variant(), ids=lambda variant: variant.name)
def test_the_machine_code_is_as_meant_and_as_documented(kernel_cache, variant):
    ptx = Compiler(kernel_cache).ptx(variant)
    assert [faults(variant, ptx, architecture) for architecture in ARCHITECTURES] == [set()] * 3
    if variant.half != "f16":
        assert table_row(variant, ptx) in "".join(page.read_text() for page in ROOT.glob("docs/gpu*.md")), (
            "see tests/gpu/resources.py"
        )


def norm(values: Floats, indices: Ints) -> None:
    """Has every fault that a kernel of this name is checked for."""
    kept = primitives.registers(64)
    for i in range(64):
        kept[i] = values[i] * 0.1
    values[0] = kept[indices[0]]


def test_each_fault_is_noticed(tmp_path):
    variant = Variant(kernel=norm, shared_bytes=100 * 1024)
    expected = {"local memory", "float64", "does not fit", *(f"no {pattern}" for pattern in VECTORS)}
    assert faults(variant, Compiler(tmp_path).ptx(variant), 89) == expected


def test_a_spill_is_noticed(kernel_cache):
    variant = attention_variants(torch.bfloat16, 256).prefill
    starved = Compiler(kernel_cache).ptx(variant).replace(".minnctapersm 2", ".minnctapersm 4")
    assert faults(variant, starved, 90) == {"local memory"}


def test_a_second_start_compiles_nothing(tmp_path, monkeypatch):
    variant = attention_variants(torch.float16, 64).merge
    first = Compiler(tmp_path).binary(variant, 89)
    assert Compiler(tmp_path).binary(variant, 90).cubin != first.cubin
    monkeypatch.delattr(compiler, "_compile")
    monkeypatch.delattr(compiler, "assemble")
    assert Compiler(tmp_path).binary(variant, 89) == first


@pytest.mark.parametrize("suffix", [".ptx", ".cubin"])
def test_a_damaged_file_is_compiled_again(tmp_path, caplog, suffix):
    variant = attention_variants(torch.float16, 64).merge
    first = Compiler(tmp_path).binary(variant, 89)
    (path,) = tmp_path.glob(f"*/*{suffix}")
    path.write_bytes(path.read_bytes()[:-100] + b"x" * 100)
    again = Compiler(tmp_path).binary(variant, 89)
    assert (b"x" * 100 in again.ptx.encode() + again.cubin, again.entry) == (False, first.entry)
    assert f"{path} cannot be used" in caplog.text


def test_an_edit_to_a_helper_changes_the_cache_folder(tmp_path, monkeypatch):
    before = Compiler(tmp_path).cache.folder
    package = shutil.copytree(ROOT / "kernels/trunkline_kernels", tmp_path / "copy")
    monkeypatch.setattr(compiler, "hash_sources", partial(compiler.hash_sources, package=package))
    assert Compiler(tmp_path).cache.folder == before
    with (package / "cuda/jit/reductions.py").open("a") as file:
        file.write("\n")
    assert Compiler(tmp_path).cache.folder != before
