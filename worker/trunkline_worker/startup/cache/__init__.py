"""Plans and sizes the KV cache, and sets up its host and disk tiers."""
