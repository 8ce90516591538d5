"""Launches products, lookups and experts on a GPU, with the kernels of `matmul/` or with torch's."""
