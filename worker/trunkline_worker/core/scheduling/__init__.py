"""Decides which sequences each step computes. Start at scheduler.py; the other files are its parts."""
