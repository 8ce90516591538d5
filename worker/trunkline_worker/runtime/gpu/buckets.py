"""The step sizes that get a CUDA graph. One graph serves decode, mixed and speculative steps of up to its size."""

from trunkline_worker.core.scheduling.scheduler import SchedulerConfig

_LARGEST = 1024  # Beyond this many tokens, the GPU's work hides the launches.


def bucket_sizes(limits: SchedulerConfig) -> list[int]:
    """In tokens, from the smallest. Above 64, padding adds at most an eighth to a step."""
    largest = min(limits.max_num_batched_tokens, _LARGEST)
    sizes = (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 512, 32), *range(512, _LARGEST, 64))
    return [size for size in sizes if size < largest] + [largest]
