"""Names the kernels' source, so that compiled code is never reused after an edit."""

import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parent
_BACKENDS = "cpu", "cuda"


def hash_sources(backend: str, package: Path = _PACKAGE) -> bytes:
    """A digest of one back end's whole tree ("cpu" or "cuda") and of everything that the back ends share.

    Numba's own cache checks only the file that defines a kernel, and misses edits to the helpers that it inlines.
    A self-check's verdict also depends on the cases and the reference.
    """
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        name = path.relative_to(package)
        if name.parts[0] == backend or name.parts[0] not in _BACKENDS:
            digest.update(f"{name}\0".encode() + path.read_bytes())
    return digest.digest()
