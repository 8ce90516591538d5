"""LoRA adapters: reading PEFT folders, and the slots that a model holds them in."""
