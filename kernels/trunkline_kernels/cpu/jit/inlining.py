"""A Numba pipeline for functions that are only ever inlined.

Numba optimizes each function and generates its machine code, together with everything that it calls. A tile that is
four helpers deep would be compiled five times. Here a helper stays LLVM IR until a kernel links it.
"""

from typing import Any

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _InlinedLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        def relink(module: Any, linkage: Linkage) -> Any:
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage
            return module

        self._shared_module = relink(self._final_module.clone(), Linkage.linkonce_odr)  # What callers link.
        relink(self._final_module, Linkage.available_externally)  # LLVM generates no code for such a function.


class InlinedOnly(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _InlinedLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
