"""Compiles kernels to native functions and keeps them on disk."""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from trunkline_kernels.cache import KernelCache
from trunkline_kernels.cpu.jit.inlining import InlinedOnly
from trunkline_kernels.cpu.jit.types import PointerType
from trunkline_kernels.source_hash import hash_sources

_Function = TypeVar("_Function", bound=Callable[..., Any])
_numba: Any = numba


def helper(function: _Function) -> _Function:
    """Mark a function that kernels call. It is compiled for each set of argument types, and inlined."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "pipeline_class": InlinedOnly}
    return cast(_Function, _numba.njit(error_model="numpy", forceinline=True, **options)(function))


def source_digest() -> str:
    """Hash everything that decides the machine code: the source, the toolchain, and the CPU's model and features."""
    toolchain = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
    target = cpu_target.target_context.codegen().magic_tuple()
    return hashlib.sha256(hash_sources("cpu") + repr((toolchain, target)).encode()).hexdigest()[:16]


class Compiler:
    """Numba's own cache is not used: it has no checksums, needs a writable folder, and misses when sources move."""

    def __init__(self, cache_dir: Path) -> None:
        self.cache = KernelCache(cache_dir / f"cpu-{source_digest()}")
        self._addresses: dict[tuple[Callable[..., None], PointerType | None], int] = {}

    def address(self, kernel: Callable[..., None], stored: PointerType | None = None) -> int:
        """Return the C entry point of `kernel`, compiled with `stored` as the type of its `Stored` pointers."""
        if (kernel, stored) not in self._addresses:
            name = "-".join(
                filter(None, [kernel.__module__.rpartition(".")[2], kernel.__name__, stored and stored.label])
            )
            self._addresses[kernel, stored] = _load(self.cache.get(f"{name}.bin", partial(_compile, kernel, stored)))
        return self._addresses[kernel, stored]


@cache
def shared_compiler(cache_dir: Path) -> Compiler:
    """Machine code stays in the process until it exits, so a model that loads again must not link its kernels again."""
    return Compiler(cache_dir)


def _compile(kernel: Callable[..., None], stored: PointerType | None) -> bytes:
    def native_type(annotation: Any) -> Any:
        if annotation is int:
            return types.int64
        element = annotation.__metadata__[0]
        return stored if element == "stored" else PointerType(element)

    parameters = inspect.signature(kernel).parameters.values()
    signature = types.void(*(native_type(parameter.annotation) for parameter in parameters))
    with global_compiler_lock:
        function = _numba.cfunc(signature, error_model="numpy")(kernel)
        return pickle.dumps((function.native_name, function._library.serialize_using_object_code()))


def _load(compiled: bytes) -> int:
    """Link machine code into this process, where it stays until exit."""
    entry, library = pickle.loads(compiled)
    context = cpu_target.target_context
    with global_compiler_lock:
        # The code needs only the symbols of Numba's runtime. Setting up the whole compiler would take a second more.
        rtsys.initialize(context)
        return int(context.codegen().unserialize_library(library).get_pointer_to_function(entry))
