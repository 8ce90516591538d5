"""Loads a language model again each time it wakes. See --max-loaded-models."""
