"""The router's policies and limits. A field that is declared with `flag` is also a command-line flag."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trunkline_protos.flags.fields import flag, validate_flags
from trunkline_protos.flags.values import (
    BadValueError,
    OneOf,
    integer,
    json_object,
    matching,
    number,
    switch,
    token_count,
    utf8,
)
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.transport.limits import MAX_CONNECTIONS, MAX_INFLIGHT_BYTES, Limits, Timeouts
from trunkline_protos.wire import MAX_REQUEST_BYTES

DNS_SCHEME = "dns:///"
ANY_TENANT = "*"
ANY = "*"  # In a CORS flag.
_MESSAGES_IN_FLIGHT = 4  # A body needs twice its size free, in a tenant's half of the budget.


def _tenant_value(item: str | tuple[str, float]) -> tuple[str, float]:
    """Parses `NAME=N`, or a bare `N` for every tenant that is not named."""
    parse = number(0.001, 1e12)
    if isinstance(item, tuple):
        return item[0], parse(item[1])
    name, equals, value = str(item).rpartition("=")
    return name if equals else ANY_TENANT, parse(value)


def _list_of(pattern: str, expected: str) -> Callable[[object], tuple[str, ...]]:
    """Parses a JSON list, as vLLM takes it, or values with commas between them."""

    def parse(given: object) -> tuple[str, ...]:
        values = given
        if isinstance(given, str):
            try:
                values = json.loads(given) if given.lstrip().startswith("[") else given.replace(",", " ").split()
            except (ValueError, RecursionError):
                values = None
        if isinstance(values, list | tuple) and all(
            isinstance(each, str) and (each == ANY or re.fullmatch(pattern, each)) for each in values
        ):
            return tuple(values)
        raise BadValueError(given, f"{ANY}, {expected}, or a JSON list of them")

    return parse


def _media_options(given: object) -> Mapping[str, Any]:
    """A server of text must start whatever this flag says, so a value that cannot be read only keeps out images."""
    try:
        return given if isinstance(given, Mapping) else json_object(given)
    except BadValueError:
        return {"image": given}


def content_format(given: object) -> str:
    """vLLM's third value, openai, would keep a message's text parts apart. The fronts join them."""
    return matching(given, "auto|string", "auto or string; auto gives a list of parts to a template that needs one")


@dataclass(frozen=True)
class Account:
    """Who an API key belongs to."""

    tenant: str
    cache: str  # The prefix cache group. Requests share cached KV pages only within a group.


@dataclass(frozen=True, kw_only=True)
class AdmissionConfig:
    """Queue limits. They apply to each model and worker pool separately, and are not shared between routers."""

    max_queued_tokens: int = flag(
        2_000_000,
        token_count(0),
        "the maximum number of queued tokens for each model and worker pool; further requests are refused",
        metavar="N",
    )
    max_queue_seconds: float = flag(
        30.0, number(0), "refuse an interactive request whose predicted wait is longer than this", metavar="SECONDS"
    )
    tenant_weights: Mapping[str, float] = flag(
        {},
        _tenant_value,
        "a tenant's weight in the fair queue; without NAME, the weight of every other tenant",
        name="tenant-weight",
        metavar="[NAME=]N",
        default_help="1",
    )
    worker_wait_seconds: float = 10.0  # How long queued requests wait for a new worker after the last one is lost.

    def __post_init__(self) -> None:
        validate_flags(self)


@dataclass(frozen=True, kw_only=True)
class CorsConfig:
    """Which web pages may call the HTTP port. Each use of a repeated flag gives one list."""

    allowed_origins: Sequence[Sequence[str]] = flag(
        (),
        _list_of(
            r"[A-Za-z][A-Za-z0-9+.-]*://[A-Za-z0-9_.:\[\]-]+", "an origin such as https://app.example, with no path"
        ),
        "the origins whose pages may call the HTTP port, or * for all",
        metavar="LIST",
    )
    allowed_methods: Sequence[Sequence[str]] = flag(
        (), _list_of("[A-Za-z]+", "a method"), "the methods that they may use", metavar="LIST", default_help="all"
    )
    allowed_headers: Sequence[Sequence[str]] = flag(
        (),
        _list_of("[A-Za-z0-9_-]+", "a header's name"),
        "the headers that they may send",
        metavar="LIST",
        default_help="all",
    )
    allow_credentials: bool = flag(False, switch, "let them send cookies and client certificates")

    def __post_init__(self) -> None:
        validate_flags(self)
        if not self.allowed_origins and (self.allowed_methods or self.allowed_headers or self.allow_credentials):
            raise ValueError("the CORS flags need --allowed-origins, which lists no origin by default; * allows all")


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    admission: AdmissionConfig = field(default_factory=AdmissionConfig)
    cors: CorsConfig = field(default_factory=CorsConfig)
    routing_policy: str = flag(
        "cost",
        OneOf("cost", "round-robin", "least-load"),
        "how to choose a worker: cost weighs cached prefixes against load; the others are baselines for benchmarks",
    )
    scheduling_policy: str = flag(
        "priority",
        OneOf("priority", "fcfs"),
        "priority orders requests by the priority that they set; fcfs refuses requests that set one",
    )
    tenant_tokens_per_minute: Mapping[str, float] = flag(
        {},
        _tenant_value,
        "a tenant's rate limit; without NAME, the limit of each other tenant",
        metavar="[NAME=]N",
        default_help="no limit",
    )
    max_connection_age_seconds: float = flag(
        300.0,
        number(1),
        "ask gRPC clients to reconnect after this long, so that they spread over new routers",
        metavar="SECONDS",
    )
    max_message_mib: int = flag(
        MAX_REQUEST_BYTES >> 20,
        integer(1, 1024),
        "the maximum size in MiB of any request, and of a one-shot model's reply",
        metavar="N",
    )
    max_inflight_mib: int | None = flag(
        None,
        integer(4),
        "the memory in MiB for requests that are still arriving, on each port; a tenant may use half of what the "
        "others leave",
        metavar="N",
        default_help=f"{MAX_INFLIGHT_BYTES >> 20}, or {_MESSAGES_IN_FLIGHT} times --max-message-mib if that is more",
    )
    max_connections: int = flag(
        MAX_CONNECTIONS,
        integer(16),
        "the maximum number of connections to each port; a low hard limit on open files lowers it",
        metavar="N",
    )
    auto_truncate: bool = flag(
        False, switch, "truncate a text that is too long for a one-shot model, unless its request says not to"
    )
    vllm_metrics: bool = flag(
        False, switch, "also report metrics under vLLM's names, such as vllm:num_requests_waiting"
    )
    allow_runtime_lora_updating: bool = flag(
        False, switch, "let clients with an API key load and unload LoRA adapters from the workers' --lora-dir"
    )
    lora_admin: tuple[str, ...] = flag(
        (), utf8, "a tenant whose keys may load and unload adapters", metavar="TENANT", default_help="every tenant"
    )
    allowed_media_domains: tuple[str, ...] = flag(
        (),
        utf8,
        "a host from which the router fetches the images that requests give by URL",
        metavar="HOST[:PORT]",
        default_help="none, so images must be inline",
    )
    media_io_kwargs: Mapping[str, Any] | None = flag(
        None,
        _media_options,
        "vLLM's options for decoding; if it has any for images, images are refused",
        metavar="JSON",
    )
    chat_template_content_format: str = flag(
        "auto",
        content_format,
        "vLLM's form for a message's content; string changes nothing for text, and with it, images are refused",
        metavar="{auto,string}",
    )
    owns_workers: bool = False  # Whether its workers have no other router, and no /metrics that anyone scrapes.
    # The keys are digests of API keys. With no accounts, the router accepts requests from anyone.
    accounts: Mapping[bytes, Account] = field(default_factory=dict)
    worker_credentials: Credentials = field(default_factory=Credentials)
    max_unread_tokens: int = 512  # A stream with more unread tokens than this is paused until its client reads.
    stall_seconds: float = 60.0  # A stream that stays paused for this long fails.
    silence_seconds: int = 5  # A worker that sends nothing for this long is dropped.
    timeouts: Timeouts = field(default_factory=Timeouts)

    def __post_init__(self) -> None:
        validate_flags(self)
        if self.limits.max_inflight_bytes < _MESSAGES_IN_FLIGHT * self.max_message_bytes:
            raise ValueError(f"--max-inflight-mib must be at least {_MESSAGES_IN_FLIGHT} times --max-message-mib")
        if self.allow_runtime_lora_updating and not self.accounts:
            raise ValueError(
                "--allow-runtime-lora-updating (or VLLM_ALLOW_RUNTIME_LORA_UPDATING) needs API keys; "
                "use --api-keys-file or VLLM_API_KEY"
            )
        if self.lora_admin and not self.allow_runtime_lora_updating:
            raise ValueError("--lora-admin needs --allow-runtime-lora-updating")
        if unknown := set(self.lora_admin) - {account.tenant for account in self.accounts.values()}:
            raise ValueError(f"--lora-admin names {min(unknown)}, but no API key belongs to that tenant")

    @property
    def limits(self) -> Limits:
        default_mib = max(MAX_INFLIGHT_BYTES >> 20, _MESSAGES_IN_FLIGHT * self.max_message_mib)
        return Limits(
            max_connections=self.max_connections,
            max_inflight_bytes=(self.max_inflight_mib or default_mib) << 20,
            max_message_bytes=self.max_message_bytes,
            timeouts=self.timeouts,
        )

    @property
    def max_message_bytes(self) -> int:
        return self.max_message_mib << 20
