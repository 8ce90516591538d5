"""Names the kernels' source, so that compiled code is never reused after an edit."""

import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parent
_SHARED = "*.py", "cases/*.py", "encoder/*.py"  # A self-check's verdict depends on the cases.


def hash_sources(backend: str, package: Path = _PACKAGE) -> bytes:
    """A digest of one back end's whole tree ("cpu" or "cuda") and of the shared modules beside it.

    Numba's own cache checks only the file that defines a kernel, and misses edits to the helpers that it inlines.
    """
    digest = hashlib.sha256()
    for path in sorted(path for pattern in (*_SHARED, f"{backend}/**/*.py") for path in package.glob(pattern)):
        digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes())
    return digest.digest()
