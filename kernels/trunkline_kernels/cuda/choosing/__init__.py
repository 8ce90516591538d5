"""Finds out, on the card itself, which kernels are right and which of those is fastest."""
