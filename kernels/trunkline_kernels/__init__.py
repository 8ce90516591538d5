"""One set of typed operations, implemented in plain torch and in Numba for CPUs."""

__all__: list[str] = []
