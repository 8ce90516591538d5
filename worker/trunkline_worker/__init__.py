"""The worker: a scheduler, a radix KV cache and a model behind a gRPC stream."""

__all__: list[str] = []
