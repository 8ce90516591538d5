"""Both cache tiers, with one folder for all workers. All three sizes are so small that each evicts under the faults."""

from pathlib import Path

from trunkline_loadtest.chaos.variants.base import Setup, Variant


def _prepare(model: str, folder: Path) -> Setup:
    sizes = "--kv-cache-tokens=1024", "--kv-offloading-size=0.04", "--kv-offloading-disk-size=0.125"
    return Setup(
        model=model,
        worker_flags=(*sizes, f"--kv-offloading-dir={folder / 'kv'}"),
        must_count=("kv_offload_hit_tokens_total",),
    )


VARIANT = Variant(help="offloads the KV cache to host memory and to a shared folder", prepare=_prepare)
