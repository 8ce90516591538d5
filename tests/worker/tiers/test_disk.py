"""The disk tier's files: their format, their size, and what damage and other workers do to them."""

import errno
import os
import random
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from trunkline_worker.runtime.tiers import segment
from trunkline_worker.runtime.tiers.disk import DiskTier
from trunkline_worker.runtime.tiers.segment import SegmentFormat

PAGE = 4096


def open_tier(folder, max_bytes=2**24, identity=b"i" * 16):
    tier = DiskTier(folder, SegmentFormat(identity=identity, page_bytes=PAGE), max_bytes=max_bytes, max_entry_pages=2)
    tier.open()
    return tier


def entry(number):
    """An odd number has two pages, and the key of a recurrent state."""
    rng = random.Random(number)
    return rng.randbytes(16) + b"s" * (number % 2), [memoryview(rng.randbytes(PAGE)) for _ in range(1 + number % 2)]


def has(tier, number):
    key, pages = entry(number)
    found = [memoryview(bytearray(PAGE)) for _ in pages]
    is_read = tier.read([(key, found)]) == 1
    assert not is_read or found == pages
    return is_read


def size_of(tier):
    return sum(path.stat().st_size for path in tier.folder.iterdir())


def test_format_1_has_these_bytes(tmp_path):
    """If this fails, raise FORMAT_VERSION. Files of another version are then left to be evicted."""
    tier, (key, pages) = open_tier(tmp_path), entry(1)
    tier.write([(key, pages)])
    tier.close()

    def number(value, size=4):
        return value.to_bytes(size, "little")

    header = b"TRUNKLKV" + number(1) + number(30) + number(PAGE, 8) + b"i" * 16
    record = b"\x11" + key + number(0) + number(2) + number(zlib.crc32(b"i" * 16 + key + b"".join(pages)))
    (path,) = (tmp_path / f"trunkline-kv-{os.geteuid()}").iterdir()
    assert path.name[24:] == f"-{'69' * 16}.kv"
    assert path.read_bytes() == (header + record + number(zlib.crc32(record))).ljust(4096, b"\0") + b"".join(pages)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


def test_workers_find_each_others_entries_without_a_close(tmp_path):
    first, second = open_tier(tmp_path), open_tier(tmp_path)
    for numbers in (range(5), range(5, 50)):
        assert first.write(list(map(entry, numbers))) == len(numbers)
        second.scan()
        assert second.take_changes() == {entry(number)[0]: True for number in numbers}
        assert all(has(second, number) for number in numbers)
    assert not open_tier(tmp_path, identity=b"j" * 16).take_changes()


def test_another_version_is_not_read(tmp_path, monkeypatch):
    open_tier(tmp_path).write([entry(0)])
    monkeypatch.setattr(segment, "FORMAT_VERSION", 2)
    assert not open_tier(tmp_path).take_changes()


def test_workers_and_models_that_write_at_once_share_one_size(tmp_path):
    limit = 2**19
    tiers = [open_tier(tmp_path, limit, bytes([index // 2]) * 16) for index in range(4)]
    (notes := tiers[0].folder / "notes.kv").write_text("")

    def fill(index):
        for number in range(1000 * index, 1000 * index + 150):
            tiers[index].write([entry(number)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(4)))
    assert limit / 2 < size_of(tiers[0]) <= limit
    assert notes.exists()
    assert size_of(open_tier(tmp_path, limit // 4)) <= limit // 4


def test_the_least_recently_used_segment_goes_first(tmp_path):
    tier = open_tier(tmp_path, 10 * 3 * PAGE)  # Each odd entry fills a segment.
    tier.write([entry(number) for number in range(1, 21, 2)])
    for age, path in enumerate(sorted(tier.folder.iterdir())):
        os.utime(path, (age, age))
    assert has(tier, 1)
    tier.take_changes()
    tier.write([entry(21)])
    assert tier.take_changes() == {entry(3)[0]: False, entry(21)[0]: True}


@pytest.mark.parametrize("seed", range(24))
def test_damage_costs_only_misses_and_is_repaired(tmp_path, seed):
    rng, numbers, writer = random.Random(seed), range(8), open_tier(tmp_path)
    writer.write(list(map(entry, numbers)))
    writer.close()
    earlier, (path,) = open_tier(tmp_path), writer.folder.iterdir()
    data = bytearray(path.read_bytes())
    at = rng.choice([rng.randrange(40), rng.randrange(40, 40 + 8 * 34), rng.randrange(4096, len(data))])
    data[at] ^= 1 << rng.randrange(8)
    path.unlink()
    if seed % 8 == 7:
        os.mkfifo(path)
    else:
        path.write_bytes([data, data[:at], data[:at] + bytes(len(data) - at)][seed % 3])
    for tier in (earlier, open_tier(tmp_path)):
        for number in numbers:
            has(tier, number)  # It checks what it returns.
        tier.write(list(map(entry, numbers)))
        assert all(has(tier, number) for number in numbers)


def test_a_full_disk_keeps_what_it_has_room_for_and_recovers(tmp_path, monkeypatch, caplog):
    tier, pwrite = open_tier(tmp_path, 2**20), os.pwrite

    def write_if_room(file, data, offset):
        if len(list(tier.folder.iterdir())) > 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(file, data[:1000], offset)

    monkeypatch.setattr(os, "pwrite", write_if_room)
    counts = [tier.write([entry(number)]) for number in range(1, 23, 2)]
    assert counts == [1] * 5 + [0, 1] * 3
    assert has(tier, 21)
    assert caplog.text.count("No space left") == 1


def test_a_folder_that_was_deleted_is_made_again(tmp_path):
    tier = open_tier(tmp_path)
    tier.write([entry(0)])
    tier.folder.rename(tmp_path / "gone")
    assert not has(tier, 0)
    assert (tier.write([entry(0)]), has(tier, 0)) == (1, True)


def test_the_folder_is_made_private_and_may_not_be_a_link(tmp_path):
    folder = open_tier(tmp_path).folder
    folder.chmod(0o775)
    assert stat.S_IMODE(open_tier(tmp_path).folder.stat().st_mode) == 0o700
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    with pytest.raises(PermissionError, match="is a link"):
        open_tier(tmp_path)
