"""Triton's Python backend: a repository's model.py, run in processes of its own."""
