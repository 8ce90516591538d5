"""What the assembler makes of each kernel. `python -m tests.gpu.resources` prints the tables in docs/gpu*.md."""

import re
import subprocess
import sysconfig
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support import CACHE_DIR
from trunkline_kernels.cuda.jit.compiler import Compiler, assemble
from trunkline_kernels.cuda.variants import every_variant

# A multiprocessor's warps, blocks and KiB of shared memory. Each has 65,536 registers in four equal parts.
ARCHITECTURES = {80: (64, 32, 164), 89: (48, 24, 100), 90: (64, 32, 228)}


@dataclass(frozen=True)
class Assembled:
    registers: int
    local_bytes: int  # Spills and stack.
    opcodes: frozenset[str]
    main_loop: tuple[str, ...]  # The opcodes of the loop that has the tensor core products.


@cache
def inspect(ptx, architecture):
    cubin, log = assemble(ptx, architecture)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        nvdisasm = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin/nvdisasm"
        listing = subprocess.run([nvdisasm, "-c", file.name], capture_output=True, text=True, check=True).stdout
    local = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    return Assembled(registers, sum(map(int, local.groups())), frozenset(_opcodes(listing)), _main_loop(listing))


def _opcodes(listing):
    return tuple(re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing))


def _main_loop(listing):
    """Every instruction that lies on a cycle through the first HMMA, whether or not each trip runs it."""
    lines = re.findall(r"^(\S+):|\*/\s+(@\S+\s+)?([A-Z][\w.]*)(.*)", listing, re.MULTILINE)
    labels, edges = {line[0]: at for at, line in enumerate(lines) if line[0]}, []
    for at, (_, guard, opcode, operands) in enumerate(lines):
        target = re.search(r"`\((\S+)\)", operands) if opcode.startswith(("BRA", "CALL")) else None
        edges += [(at, labels[target[1]])] if target else []
        if guard or "," in operands or not opcode.startswith(("BRA", "EXIT")):
            edges.append((at, at + 1))
    first = next((at for at, line in enumerate(lines) if line[2].startswith("HMMA")), None)
    cycle = _reached(first, edges) & _reached(first, [edge[::-1] for edge in edges])
    return tuple(lines[at][2] for at in sorted(cycle) if lines[at][2])


def _reached(start, edges):
    following, found, waiting = defaultdict(list), set(), [start]
    for source, target in edges:
        following[source].append(target)
    while waiting:
        waiting += (new := set(following[waiting.pop()]) - found)
        found |= new
    return found


def resident_warps(variant, registers, architecture):
    max_warps, max_blocks, shared_kib = ARCHITECTURES[architecture]
    warps = variant.threads // 32
    by_registers = 4 * (16384 // (-(-registers // 8) * 8 * 32))
    by_shared = shared_kib * 1024 // (variant.shared_bytes + 1024)
    return warps * min(min(max_warps, by_registers) // warps, max_blocks, by_shared)


def table_row(variant, ptx):
    counts = {each: inspect(ptx, each).registers for each in ARCHITECTURES}
    cells = [f"{count}, {resident_warps(variant, count, each)}" for each, count in counts.items()]
    cells = [f"`{variant.name.replace('-bf16', '')}`", variant.threads, f"{variant.shared_bytes:,}", *cells]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    for variant in sorted(every_variant(), key=lambda each: (each.kernel.__name__, each.constants)):
        if variant.half != "f16":
            print(table_row(variant, Compiler(CACHE_DIR / "kernels").ptx(variant)))
