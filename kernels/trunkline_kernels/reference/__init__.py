"""The operations in plain torch, on any device: the definition that other implementations are tested against."""
