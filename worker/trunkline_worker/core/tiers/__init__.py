"""Keeps copies of cached pages in host memory and on disk. It decides what to copy; runtime/tiers moves the bytes."""
