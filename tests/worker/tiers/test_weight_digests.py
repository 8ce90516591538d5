"""The digests that tie the disk tier's files to a model's weights."""

import hashlib
import math
from unittest import mock

from trunkline_worker.runtime.tiers import weight_digests as module
from trunkline_worker.runtime.tiers.weight_digests import weight_digests


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_a_file_is_read_again_only_if_it_has_changed_or_is_too_new_to_tell(tmp_path, monkeypatch):
    (path := tmp_path / "model.safetensors").write_bytes(b"old")
    monkeypatch.setattr(hashlib, "file_digest", reads := mock.Mock(wraps=hashlib.file_digest))
    for seconds, num_reads in ((math.inf, 2), (-math.inf, 3)):
        monkeypatch.setattr(module, "SETTLE_SECONDS", seconds)
        assert weight_digests([path, path], tmp_path, 1) == [sha256(b"old")] * 2
        assert reads.call_count == num_reads
    (tmp_path / "next").write_bytes(b"new")
    (tmp_path / "next").replace(path)
    assert weight_digests([path], tmp_path, 1) == [sha256(b"new")]
    (note,) = (tmp_path / "weight-digests").iterdir()
    note.write_bytes(note.read_bytes()[:-1] + b"\xff")
    assert weight_digests([path], tmp_path, 1) == weight_digests([path], path, 1) == [sha256(b"new")]


def test_a_download_is_not_read(tmp_path, monkeypatch):
    (blob := tmp_path / "blobs" / sha256(b"weights")).parent.mkdir()
    blob.write_bytes(b"weights")
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    monkeypatch.delattr(hashlib, "file_digest")
    assert weight_digests([link], tmp_path, 1) == [sha256(b"weights")]
