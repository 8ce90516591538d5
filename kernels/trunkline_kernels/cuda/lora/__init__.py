"""LoRA on a GPU."""
