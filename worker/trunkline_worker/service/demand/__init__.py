"""Serves more language models than fit in memory, by putting some to sleep. See --max-loaded-models."""
