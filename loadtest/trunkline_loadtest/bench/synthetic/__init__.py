"""Seeded random inputs for benchmarks: prompts, pictures, LoRA adapters and models."""
