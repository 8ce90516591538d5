"""The metrics of a model that reads images."""

from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_worker.core.image_parts import ImageTotals


def image_rows(
    totals: ImageTotals, *, tower_bytes: int, received_bytes: int, decode_seconds: float, num_failed: int
) -> list[MetricRow]:
    return [
        ("images_total", "Images in the prompts of admitted sequences.", totals.prompt_images),
        ("image_prefix_cache_hits_total", "Images whose tokens were all in the prefix cache.", totals.prefix_hits),
        ("images_computed_total", "Images that went through the vision tower.", totals.computed),
        ("images_pending", "Images that are being fetched, decoded or computed.", totals.num_pending),
        ("image_decode_failures_total", "Images that could not be decoded.", num_failed),
        ("image_decode_seconds_total", "Time spent decoding and resizing images.", decode_seconds),
        ("image_received_bytes_total", "Bytes of the image files that routers sent.", received_bytes),
        ("image_cache_capacity_tokens", "Size of the cache of image embeddings.", totals.capacity_tokens),
        ("image_cache_used_tokens", "Image tokens whose embeddings are cached.", totals.cached_tokens),
        ("image_cache_evictions_total", "Images whose embeddings were evicted.", totals.evictions),
        ("vision_tower_tokens_total", "The tower's FLOPs, in prefill tokens of the step budget.", totals.tower_tokens),
        ("vision_tower_bytes", "Memory planned for the tower's weights, activations and cache.", tower_bytes),
    ]
