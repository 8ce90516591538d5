"""The flags that keep KV cache pages in host memory and on disk."""

import os
from dataclasses import dataclass
from pathlib import Path

from trunkline_protos.flags.fields import Scope, flag
from trunkline_protos.flags.values import folder, number

_DEFAULT_DISK_GIB = 16.0
_BUFFER_GIB = 0.25


def _absolute_folder(value: object) -> Path:
    return Path(os.path.abspath(folder(value)))


@dataclass(frozen=True, kw_only=True)
class OffloadingFlags:
    kv_offloading_size: float | None = flag(
        None,
        number(0, 65536),
        "keep copies of KV cache pages in this much host memory, for each worker, and load them after an eviction",
        metavar="GIB",
        default_help=f"off, or a buffer of at least {_BUFFER_GIB:g} with --kv-offloading-dir",
        scope=Scope.LANGUAGE,
    )
    kv_offloading_dir: Path | None = flag(  # noqa: RUF009 (the default is None)
        None,
        _absolute_folder,
        "keep copies of KV cache pages in this folder, which outlives restarts and which workers may share",
        metavar="FOLDER",
        default_help="off",
        scope=Scope.LANGUAGE,
    )
    kv_offloading_disk_size: float | None = flag(
        None,
        number(0.001, 65536),
        "the most that --kv-offloading-dir may hold, for all the workers that share it together",
        metavar="GIB",
        default_help=f"{_DEFAULT_DISK_GIB:g}",
        scope=Scope.LANGUAGE,
    )

    @property
    def host_tier_bytes(self) -> int:
        """0 if nothing is offloaded. Pages pass through host memory on their way to and from the disk."""
        return int((self.kv_offloading_size or (_BUFFER_GIB if self.kv_offloading_dir else 0)) * 2**30)

    @property
    def disk_tier_bytes(self) -> int:
        return int((self.kv_offloading_disk_size or _DEFAULT_DISK_GIB) * 2**30) if self.kv_offloading_dir else 0

    def check_offloading(self, has_prefix_caching: bool, error_type: type[Exception]) -> None:
        """Refuse a flag that would have no effect."""
        if self.kv_offloading_disk_size and not self.kv_offloading_dir:
            raise error_type("--kv-offloading-disk-size needs --kv-offloading-dir")
        if (self.kv_offloading_size or self.kv_offloading_dir) and not has_prefix_caching:
            name = "--kv-offloading-dir" if self.kv_offloading_dir else "--kv-offloading-size"
            raise error_type(f"{name} extends the prefix cache, so it does not work with --no-enable-prefix-caching")
