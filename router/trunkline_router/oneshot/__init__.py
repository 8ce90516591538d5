"""Requests to models that answer in one pass."""
