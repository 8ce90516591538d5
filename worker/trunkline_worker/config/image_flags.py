"""The flags for images in chats. They keep vLLM's spelling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trunkline_protos.flags.fields import flag
from trunkline_protos.flags.values import BadValueError, json_object, number, switch
from trunkline_protos.images.limits import DEFAULT_CHAT_IMAGES, MAX_CHAT_IMAGES


def _limits(value: object) -> dict[str, int]:
    """vLLM takes `{"image": 4}`, `{"image": {"count": 4}}` and, in older releases, `image=4,video=0`."""
    given: dict[str, Any]
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        given = {name.strip(): count.strip() for name, _, count in (each.partition("=") for each in value.split(","))}
    else:
        given = json_object(value)
    limits = {}
    for name, each in given.items():
        count = str(each.get("count", DEFAULT_CHAT_IMAGES) if isinstance(each, dict) else each)
        if name not in ("image", "video", "audio", "vision_chunk") or not count.isdecimal() or len(count) > 9:
            raise BadValueError(value, 'a count for image, video or audio, such as {"image": 4} or image=4')
        limits[name] = int(count)
    return limits


@dataclass(frozen=True, kw_only=True)
class ImageFlags:
    language_model_only: bool = flag(
        False, switch, "serve only the text model of a multimodal checkpoint, and leave its vision tower unloaded"
    )
    limit_mm_per_prompt: Mapping[str, int] | None = flag(
        None,
        _limits,
        f'the most images in a request, up to {MAX_CHAT_IMAGES}, as {{"image": N}}; 0 serves only text',
        metavar="JSON",
        default_help=f"{DEFAULT_CHAT_IMAGES} images",
    )
    mm_processor_kwargs: Mapping[str, Any] | None = flag(
        None,
        json_object,
        'options of the image processor that set the size of an image, such as {"max_pixels": 1048576}',
        metavar="JSON",
        default_help="the model's own",
    )
    mm_processor_cache_gb: float | None = flag(
        None,
        number(0, 4096),
        "the size in GiB of the cache of image embeddings, on the model's device; it always holds the largest image",
        metavar="GIB",
        default_help="65,536 image tokens, in at most 0.25 GiB",
    )

    @property
    def max_images(self) -> int:
        limit = (self.limit_mm_per_prompt or {}).get("image", DEFAULT_CHAT_IMAGES)
        return 0 if self.language_model_only else min(limit, MAX_CHAT_IMAGES)
