"""Loads the encoders that run on our kernels, and runs packed batches of texts through them."""
