"""What the tools raise."""


class BenchError(Exception):
    """A tool cannot go on, for a reason that the user can act on."""
