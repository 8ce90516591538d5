"""The protocol version, limits, metadata keys and address helpers that clients, routers and workers share."""

PROTOCOL_VERSION = 1
# The sampling parameters that a worker of an earlier release would ignore. See `LanguageModel.added_parameters`.
ADDED_PARAMETERS = ("allowed_token_ids", "bad_words", "prompt_ranks", "thinking_token_budget")
MAX_REQUEST_BYTES = 32 << 20  # The default of --max-message-mib.
HEARTBEAT_SECONDS = 1.0
# A request that generates this many tokens for each choice after a failover did not cause the crashes before it.
PROBATION_TOKENS = 16
MAX_LANGUAGE_MODELS = 64  # That one worker offers. Each has its own stream to each router.
MODEL_INDEX_KEY = "x-model-index"  # Which of a worker's language models a call is about. The default is the first.
TENANT_KEY = "x-tenant-id"
REQUEST_ID_KEY = "x-request-id"
AUTHORIZATION_KEY = "authorization"


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1", "[::1]") or host.startswith("127.")


def join_address(host: str, port: int) -> str:
    """Return `host:port`, with brackets around an IPv6 host."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
