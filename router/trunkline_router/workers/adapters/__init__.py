"""LoRA adapters, which a router knows only through its workers."""
