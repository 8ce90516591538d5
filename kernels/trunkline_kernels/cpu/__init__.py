"""The operations in Numba, for CPUs. A result never depends on the batch, the tile or the thread count."""
