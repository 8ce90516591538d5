"""OpenAI's format for HTTP errors."""

from collections.abc import Sequence
from typing import Any

from trunkline_protos.errors import CONTEXT_LENGTH, MODEL_NOT_FOUND
from trunkline_router.api.http_errors import HttpError
from trunkline_router.generate.sampling import PARAMETERS

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {CONTEXT_LENGTH: "context_length_exceeded", MODEL_NOT_FOUND: "model_not_found"}  # Clients act on these.
_SAMPLING_PARAMS = tuple((rf"^sampling\.{row.name}$", row.http_name or row.name) for row in PARAMETERS)
_COMPLETION_PARAMS = (
    (r"^texts", "input"),
    (r"^token_ids$", "prompt"),
    (r"\.parts\[", ".content["),
    (r"^output_format.*", "response_format"),
    (r"^(tools\[\d+\])\.(name|parameters)(_json)?$", r"\1.function.\2"),
)
_TEMPLATE_PARAMS = (
    (r"^template\.variables_json$", "chat_template_kwargs"),
    (r"^template\.image_options_json$", "mm_processor_kwargs"),
    (r"^template\.", ""),
)


def render_error(error: HttpError, params: Sequence[tuple[str, str]] = _COMPLETION_PARAMS) -> dict[str, Any]:
    """Return the error's body. `params` has a route's own rules for `HttpError.renamed`."""
    error = error.renamed((*params, *_SAMPLING_PARAMS, *_TEMPLATE_PARAMS))
    return {
        "error": {
            "message": error.message,
            "type": "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error"),
            "param": error.field or None,
            "code": _CODES.get(error.reason, error.code),
        }
    }
