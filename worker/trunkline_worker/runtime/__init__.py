"""Turns step plans into tensors, runs the model on them and samples."""
