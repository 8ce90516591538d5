from tests.support.uninitialized import poisoned_memory  # noqa: F401
