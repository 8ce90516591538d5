"""Hashes that routers and workers must compute identically, across processes and releases."""

import struct
from collections.abc import Mapping, Sequence
from hashlib import blake2b

from trunkline_protos.images.prompt import PromptImage

_PAGE_SCHEME = b"trunkline.page.1"
_DIGEST_BYTES = 16  # The prefix cache compares hashes and not tokens, so collisions must be infeasible.


def root_hash(model: str, namespace: str, adapter: bytes = b"") -> bytes:
    """Return the parent hash of a sequence's first page. It keeps models, namespaces and adapters' digests apart."""
    name = model.encode()
    data = struct.pack("<I", len(name)) + name + namespace.encode()
    return blake2b(data, digest_size=_DIGEST_BYTES, key=adapter, person=_PAGE_SCHEME).digest()


def page_hashes(
    parent: bytes, token_ids: Sequence[int], page_size: int, images: Sequence[PromptImage] = (), offset: int = 0
) -> list[bytes]:
    """Return a chained hash for each full page, which covers the page's tokens and all tokens before them.

    An image's digest joins the chain in the page of its first token. `offset` is the position of `token_ids[0]`.
    """
    digests: dict[int, bytes] = {}  # By where their page starts in `data`.
    for image in images:
        page, place = divmod(image.start - offset, page_size)
        key = 4 * page_size * page
        digests[key] = digests.get(key, b"") + struct.pack("<I", place) + image.digest
    data = struct.pack(f"<{len(token_ids)}I", *token_ids)
    page_bytes = 4 * page_size
    hashes = []
    for start in range(0, len(data) - page_bytes + 1, page_bytes):
        parent = blake2b(parent + data[start : start + page_bytes] + digests.get(start, b"")).digest()[:_DIGEST_BYTES]
        hashes.append(parent)
    return hashes


def files_digest(files: Mapping[str, bytes]) -> str:
    """Return one digest of the names and contents of these files."""
    digest = blake2b(digest_size=_DIGEST_BYTES)
    for name, data in sorted(files.items()):
        digest.update(f"{name}\0{len(data)}\0".encode())
        digest.update(data)
    return digest.hexdigest()
