"""Anthropic's format for HTTP errors."""

from typing import Any

from trunkline_protos.errors import CONTEXT_LENGTH
from trunkline_router.api.http_errors import HttpError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_FIELDS = (
    (r"^sampling\.stop$", "stop_sequences"),
    (r"^sampling\.thinking_token_budget$", "thinking.budget_tokens"),
    (r"^sampling\.", ""),
    (r"^output_format(\.json_schema)?$", "output_config.format"),
    (r"^template\.variables_json$", "chat_template_kwargs"),
    (r"^template\.image_options_json$", "mm_processor_kwargs"),
    (r"^messages\[\d+\]\.parts.*", "messages"),
    (r"^template\.continue_final_message$", "messages"),
    (r"\.parameters_json$", ".input_schema"),
)


def render_error(error: HttpError) -> dict[str, Any]:
    """Return the error's body, which is also a stream's error event."""
    error = error.renamed(_FIELDS)
    message = error.message
    if error.reason == CONTEXT_LENGTH:  # Claude Code compacts its chat when it sees these words.
        message = "prompt is too long" + message.removeprefix(error.field)
    return {"type": "error", "error": {"type": _TYPES.get(error.status, "invalid_request_error"), "message": message}}
