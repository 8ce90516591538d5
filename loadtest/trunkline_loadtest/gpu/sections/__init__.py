"""The sections of the GPU check. `sections` in report.py names each one's module and time limit."""
