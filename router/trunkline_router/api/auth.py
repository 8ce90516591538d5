"""Authentication: API keys, tenants, and the request id and trace headers."""

import hashlib
import logging
import math
import re
import secrets
import time
from collections.abc import Callable, Mapping

import grpc

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.telemetry.spans import TRACE_KEYS
from trunkline_protos.transport.channels import bearer_tokens
from trunkline_protos.wire import AUTHORIZATION_KEY, REQUEST_ID_KEY, TENANT_KEY
from trunkline_router.caller import Caller
from trunkline_router.config import ANY_TENANT, Account

logger = logging.getLogger(__name__)

MAX_NAME_CHARS = 128
KEY_HEADER = "x-api-key"  # Where Anthropic's clients send the key.

_NAME = rf"[\w.@-]{{1,{MAX_NAME_CHARS}}}"
_ENTRY = re.compile(
    rf"(?P<key>[A-Za-z0-9_.~+/:-]{{16,512}}={{0,2}})(?:\s+(?P<tenant>{_NAME})(?:\s+cache=(?P<group>{_NAME}))?)?"
)
_MIN_KEY_SYMBOLS = 5


def parse_keys(text: str) -> dict[bytes, Account]:
    """Parse lines of `KEY [TENANT [cache=GROUP]]` into accounts, indexed by the digest of the key.

    The syntax is strict so that a typo cannot turn a tenant's name into a valid key. Errors never quote a line, because
    it may hold a key.
    """
    accounts: dict[bytes, Account] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        if not (entry := re.split(r"(?:^|\s)#", line)[0].strip()):
            continue
        if not (match := _ENTRY.fullmatch(entry)) or len(set(match["key"])) < _MIN_KEY_SYMBOLS:
            raise ValueError(
                f"line {number}: expected KEY [TENANT [cache=GROUP]], with a random KEY of 16 to 512 characters"
            )
        key, tenant, group = match.group("key", "tenant", "group")
        if tenant and len(tenant) == len(key):
            raise ValueError(f"line {number}: the tenant is as long as the key, so it looks like a second key")
        if (digest := _digest(key.encode())) in accounts:
            raise ValueError(f"line {number}: the same key is on an earlier line")
        # The prefixes keep a tenant's prefix cache separate from that of a group with the same name.
        cache = f"group {group}" if group else f"tenant {tenant}" if tenant else f"key {_digest(digest).hex()}"
        accounts[digest] = Account(tenant or f"key-{number}", cache)
    if not accounts:
        raise ValueError("it has no key")
    return accounts


def _is_name(text: str) -> bool:
    return text != ANY_TENANT and len(text) <= MAX_NAME_CHARS and text.isprintable()


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so that the time of a lookup reveals nothing about them."""
    return hashlib.sha256(key).digest()


class Authenticator:
    """Identifies the caller of a gRPC call or an HTTP request. With no accounts configured, anyone may call."""

    def __init__(self, accounts: Mapping[bytes, Account], on_rejected: Callable[[TrunklineError], None]) -> None:
        self._accounts = accounts
        self._on_rejected = on_rejected
        self._has_warned = False

    def identify(
        self, values_of: Callable[[str], list[str]], seconds_left: float | None, key_header: str | None = None
    ) -> Caller:
        """Return the caller, or raise. `values_of` returns every value of an HTTP header or a gRPC metadata key.

        The API key is a bearer token, or the value of `key_header`.
        """
        try:
            return self._identify(values_of, seconds_left, key_header)
        except TrunklineError as error:
            self._on_rejected(error)
            raise

    def _identify(
        self, values_of: Callable[[str], list[str]], seconds_left: float | None, key_header: str | None
    ) -> Caller:
        account = self._by_key(values_of, key_header) if self._accounts else _by_header(values_of(TENANT_KEY))
        ids = values_of(REQUEST_ID_KEY)
        if ids and ids[0] and not re.fullmatch(f"[ -~]{{1,{MAX_NAME_CHARS}}}", ids[0]):
            raise invalid(REQUEST_ID_KEY, f"expected up to {MAX_NAME_CHARS} printable ASCII characters")
        deadline = math.inf if seconds_left is None else time.monotonic() + seconds_left
        trace = {key: values[0] for key in TRACE_KEYS if (values := values_of(key))}
        request_id = (ids and ids[0]) or secrets.token_hex(12)
        return Caller(account=account, deadline=deadline, request_id=request_id, trace_headers=trace)

    def _by_key(self, values_of: Callable[[str], list[str]], key_header: str | None) -> Account:
        tokens = bearer_tokens(values_of(AUTHORIZATION_KEY))
        keys = [key.strip().encode(errors="replace") for key in values_of(key_header)] if key_header else []
        if max(len(keys), len(tokens)) != 1:
            ways = f"`{key_header}: KEY` or " * bool(key_header) + "`authorization: Bearer KEY`"
            raise TrunklineError(grpc.StatusCode.UNAUTHENTICATED, f"send one API key, as {ways}")
        # A client or a gateway may fill in both headers, one of them with a placeholder.
        accounts = (self._accounts.get(_digest(key)) for key in keys + tokens)
        if (account := next(filter(None, accounts), None)) is None:
            raise TrunklineError(grpc.StatusCode.UNAUTHENTICATED, "the API key is not valid")
        if not self._has_warned and values_of(TENANT_KEY):
            self._has_warned = True
            logger.warning(
                "A request has the %s header; it is ignored because API keys identify the tenants", TENANT_KEY
            )
        return account


def _by_header(tenants: list[str]) -> Account:
    """Without API keys, the caller names its own tenant, and all tenants share one prefix cache."""
    if len(tenants) > 1 or not all(map(_is_name, tenants)):
        raise invalid(TENANT_KEY, f"expected one name of up to {MAX_NAME_CHARS} characters, other than {ANY_TENANT}")
    return Account(tenants[0] if tenants else "", cache="")
