"""Versions, limits and timings of the two gRPC hops."""

PROTOCOL_VERSION = 1
MAX_REQUEST_BYTES = 16 << 20
HEARTBEAT_SECONDS = 1.0

# Replies are bounded by the limits on requests. A limit of their own could only cut a stream that many share.
CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1),)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
