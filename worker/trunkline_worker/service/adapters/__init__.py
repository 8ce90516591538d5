"""Finds LoRA adapters by name, keeps them in host memory, and tells the routers about them."""
