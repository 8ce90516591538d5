"""Versions, limits and timings of the two gRPC hops."""

PROTOCOL_VERSION = 1
MAX_REQUEST_BYTES = 16 << 20
HEARTBEAT_SECONDS = 1.0
TENANT_KEY = "x-tenant-id"


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1", "[::1]") or host.startswith("127.")


def channel_options(address: str, allow_proxy: bool = True) -> tuple[tuple[str, int], ...]:
    # Replies are bounded by the limits on requests. A limit of their own could only cut a stream that many share.
    use_proxy = allow_proxy and not is_loopback(address.rpartition(":")[0])
    return ("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", int(use_proxy))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
