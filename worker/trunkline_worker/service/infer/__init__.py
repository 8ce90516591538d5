"""Serves `Infer` and `InferStream`, the calls to one-shot models."""
