"""The part of an HTTP error that all fronts share: its status and headers. Each front renders the body itself."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from aiohttp import web
from grpc import StatusCode

from trunkline_protos.errors import MODEL_NOT_FOUND, TrunklineError

logger = logging.getLogger(__name__)

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ABORTED: 408,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class HttpError:
    """A failed HTTP request, before a front has put it into its own format."""

    status: int
    message: str
    code: str  # The gRPC code or the HTTP status phrase, in snake case.
    reason: str = ""  # As in TrunklineError.
    field: str = ""  # The request field at fault, by its name in the protos.
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        """Convert what a handler raised. Anything but a TrunklineError is a bug: it is logged and becomes a 500."""
        if not isinstance(error, TrunklineError):
            logger.error("A request failed with an unexpected error", exc_info=error)
            error = TrunklineError(StatusCode.INTERNAL, "internal error in the router")
        status = _STATUSES.get(error.code, 500)
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if (delay := error.retry_delay) is not None:
            headers = {"Retry-After": str(math.ceil(delay)), "retry-after-ms": str(math.ceil(1000 * delay))}
        elif status == 429:
            status = 413  # Without a retry delay, RESOURCE_EXHAUSTED means that a message is too large.
        return cls(
            status=status,
            message=error.message,
            code=error.code.name.lower(),
            # A model is all that a request looks up. The code decides, as a worker's error arrives with no reason.
            reason=MODEL_NOT_FOUND if error.code is StatusCode.NOT_FOUND else error.reason,
            field=error.field,
            headers=headers,
        )

    @classmethod
    def from_aiohttp(cls, error: web.HTTPException, message: str) -> Self:
        """Convert one of aiohttp's own errors: an unknown path, a wrong method or an oversized body."""
        return cls(
            status=error.status,
            message=message,
            code=error.reason.lower().replace(" ", "_"),
            headers={"Allow": error.headers["Allow"]} if "Allow" in error.headers else {},
        )

    def renamed(self, rules: Iterable[tuple[str, str]]) -> Self:
        """Name the field as the client's JSON does. Each rule is a pattern and its replacement, applied in order."""
        field = self.field
        for pattern, replacement in rules:
            field = re.sub(pattern, replacement, field)
        return dataclasses.replace(self, field=field, message=field + self.message.removeprefix(self.field))


ErrorRenderer = Callable[[HttpError], dict[str, Any]]  # Returns the JSON body of an error in a front's format.
