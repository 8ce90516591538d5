"""The dynamic batcher, for models that answer in one pass."""
