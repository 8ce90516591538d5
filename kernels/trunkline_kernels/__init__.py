"""One set of typed operations, implemented in plain torch and in Numba for CPUs and NVIDIA GPUs."""

__all__: list[str] = []
