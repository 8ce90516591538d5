"""OpenAI's format for HTTP errors, with the field names of the Responses API."""

from typing import Any

from trunkline_router.api.http_errors import HttpError
from trunkline_router.api.openai import errors

_FIELDS = (
    (r"^messages.*", "input"),
    (r"^sampling\.max_tokens$", "max_output_tokens"),
    (r"^output_format.*", "text.format"),
    (r"\.parameters_json$", ".parameters"),
    (r"\.input_format$", ".format"),
)


def render_error(error: HttpError) -> dict[str, Any]:
    return errors.render_error(error, _FIELDS)
