"""Names the kernels' source, so that compiled code is never reused after an edit."""

import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parent


def hash_sources(backend: str, package: Path = _PACKAGE) -> bytes:
    """A digest of one back end's whole tree ("cpu" or "cuda") and of the shared modules beside it.

    Numba's own cache checks only the file that defines a kernel, and misses edits to the helpers that it inlines.
    """
    digest = hashlib.sha256()
    for path in sorted([*package.glob("*.py"), *package.glob("encoder/*.py"), *(package / backend).rglob("*.py")]):
        digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes())
    return digest.digest()
