"""Checkpoints, and the model families that they load into."""
