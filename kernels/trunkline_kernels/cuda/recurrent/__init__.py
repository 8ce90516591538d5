"""Gated DeltaNet and Mamba-2 layers on a GPU."""
