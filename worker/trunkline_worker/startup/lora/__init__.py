"""Finds a model's LoRA adapters at start-up, and allocates their slots."""
