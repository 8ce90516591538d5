"""A message's content as the HTTP fronts collect it: texts and images in order."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.json_body import JsonFields

# SGLang's and vLLM's other options for images. They go to the model's processor too, which refuses them by name.
_OTHER_OPTIONS = ("images_config", "max_dynamic_patch", "min_dynamic_patch", "mm_payload", "return_mm_kwargs")


@dataclass(frozen=True)
class Picture:
    """An image part. See `Image` in inference.proto."""

    url: str
    detail: str = ""
    fallback_text: str = ""


Content = Sequence[str | Picture]


def left_out(what: str) -> str:
    """Return the note that stands for media in a tool's result, from which the model can tell the user what it lacks.

    The client keeps the result in its chat, so a 400 would fail every later turn too.
    """
    return f"[The tool returned {what}, which this model cannot see.]"


def picture(url: str, detail: str | None, is_from_tool: bool) -> Picture:
    return Picture(url, detail or "", left_out("an image") if is_from_tool else "")


def join(separator: str, contents: Iterable[Content]) -> Content:
    """Like `str.join`. Beside an image, the separator goes into its fallback text, and so not into the prompt."""
    pieces: list[str | Picture] = []
    for content in contents:
        first, *rest = content or [""]
        if pieces and isinstance(first, Picture):
            first = _padded(first, before=separator)
        elif pieces and isinstance(last := pieces[-1], Picture):
            pieces[-1] = _padded(last, after=separator)
        elif pieces:
            pieces.append(separator)
        pieces += [first, *rest]
    merged: list[str | Picture] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        same = list(run)
        merged += ["".join(map(str, same))] if is_text else same
    return merged


def message_fields(content: Content) -> dict[str, Any]:
    """Return a ChatMessage's `content`, or its `parts` if there is an image."""
    if all(isinstance(piece, str) for piece in content):
        return {"content": "".join(map(str, content))}
    return {"parts": [{"text": each} if isinstance(each, str) else {"image": vars(each)} for each in content]}


def read_image_options(body: JsonFields, request: pb.GenerateRequest | pb.TokenizeRequest) -> None:
    """Copy the options for images into a request whose messages have been read. Without images they change nothing."""
    given, decoding = body.raw("mm_processor_kwargs") or {}, body.raw("media_io_kwargs")
    options = {name: body.raw(name) for name in _OTHER_OPTIONS}
    options["media_io_kwargs"] = decoding.get("image") if isinstance(decoding, dict) else decoding
    if any(message.parts for message in request.messages):
        if isinstance(given, dict):  # Any other type is refused later, and only if the model reads images.
            given = given | {name: True for name, value in options.items() if value}
        request.template.image_options_json = json.dumps(given) if given else ""


def _padded(image: Picture, before: str = "", after: str = "") -> Picture:
    return replace(image, fallback_text=before + image.fallback_text + after) if image.fallback_text else image
