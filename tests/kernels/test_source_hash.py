import shutil

import pytest

from tests.support import ROOT
from trunkline_kernels.source_hash import hash_sources


@pytest.mark.parametrize(
    ("edited", "stale"),
    [
        ("cpu/jit/tiles.py", {"cpu"}),
        ("cuda/jit/reductions.py", {"cuda"}),
        ("operands.py", {"cpu", "cuda"}),
        ("reference/attention.py", {"cpu", "cuda"}),
        ("cases/attention.py", {"cpu", "cuda"}),
    ],
)
def test_an_edit_changes_the_hash_of_each_back_end_that_it_can_affect(tmp_path, edited, stale):
    package = shutil.copytree(ROOT / "kernels/trunkline_kernels", tmp_path / "copy")
    (package / edited).write_text((package / edited).read_text() + "\n")
    assert {name for name in ("cpu", "cuda") if hash_sources(name, package) != hash_sources(name)} == stale
