"""Attention over paged keys and values, on a GPU."""
