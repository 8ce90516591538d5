"""Chooses a device's kernels and types, and checks and times the CUDA kernels before they are used."""
