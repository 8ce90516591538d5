"""Workloads, and the driver that measures a server with them."""

__all__: list[str] = []
