"""Brings LoRA adapters from their folders to a model's slots."""
