"""inlining.py overrides a private method of Numba's, so a new release could undo it without an error."""

from numba import int64, njit

from trunkline_kernels.cpu.jit.compiler import helper


@helper
def doubled(x):
    return 2 * x


def test_a_helper_runs_inside_its_caller_and_has_no_machine_code_of_its_own():
    doubled.compile((int64,))
    [result] = doubled.overloads.values()
    assert result.library.get_pointer_to_function(result.fndesc.llvm_func_name) == 0
    assert njit(lambda x: doubled(x) + 1)(20) == 41
