"""Generated stubs for the trunkline.v1 protos."""
