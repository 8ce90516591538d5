"""The protos, their stubs in `trunkline_protos.v1`, and what both ends of a stream must agree on."""

__all__: list[str] = []
