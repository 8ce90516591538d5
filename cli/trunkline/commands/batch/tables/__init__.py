"""Writes a finished run as a table: the input's columns, and then those of the answers."""
