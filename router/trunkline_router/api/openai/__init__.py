"""The OpenAI API, as an adapter over the same requests and replies as gRPC."""
