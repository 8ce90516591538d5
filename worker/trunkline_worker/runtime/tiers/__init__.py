"""Moves pages between the KV cache, host memory and the disk, as core/tiers asks."""
