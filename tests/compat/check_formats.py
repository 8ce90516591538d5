"""What a release stored still opens whole, and what the tree writes still has every key that the release wrote."""

import json
import shutil

import pytest
import yaml

from tests.compat import formats
from tests.compat.builds import TREE
from tests.compat.facts import assert_kept, json_shape, read_facts


@pytest.fixture(scope="module")
def samples(recorded):
    return recorded / "formats"


@pytest.fixture(scope="module")
def server(samples, checkpoints):
    with formats.configured_server(TREE, checkpoints, samples / "config.yaml") as server:
        yield server


def assert_same_shape(sample, found):
    assert_kept(json_shape(json.loads(sample.read_text())), json_shape(found))


def test_a_config_file_has_the_same_effects(samples, server):
    assert_kept(read_facts(samples / "config.txt"), formats.config_effects(server))


@pytest.mark.parametrize("name", formats.REPORTS)
def test_reports(samples, checkpoints, server, name):
    assert_same_shape(samples / f"{name}.json", json.loads(formats.REPORTS[name](TREE, checkpoints, server)))


@pytest.mark.parametrize("name", formats.SIZINGS)
def test_sizing_gives_the_same_numbers(samples, checkpoints, name):
    expected, found = json.loads((samples / f"{name}.json").read_text()), formats.sizing(TREE, checkpoints, name)
    assert_kept(json_shape(expected), json_shape(found))
    assert (found["model"], found["context"]) == (expected["model"], expected["context"])
    rows = [{key: row[key] for key in expected["sizes"][0]} for row in found["sizes"]]
    assert [row for row in expected["sizes"] if row not in rows and row["weights"] != "fp8"] == []
    # Release 0.1.0 repeated an FP8 weight's scales, which took a sixteenth more memory.
    old, new = ([row for row in each if row["weights"] == "fp8"] for each in (expected["sizes"], rows))
    for before, after in zip(old, new, strict=True):
        assert 16 / 17 <= after["weight_bytes_a_card"] / before["weight_bytes_a_card"] <= 1
        assert after["kv_bytes_a_token_a_card"] == before["kv_bytes_a_token_a_card"]


def test_tune_writes_the_same_report_and_files(samples, checkpoints):
    assert_same_shape(samples / "tune.json", formats.tune(TREE, checkpoints))
    for name in ("tuned.yaml", "tuned.values.yaml"):
        assert_kept(*(json_shape(yaml.safe_load((folder / name).read_text())) for folder in (samples, checkpoints)))


def test_a_half_done_batch_resumes(samples, checkpoints):
    for name in ("input.jsonl", "output.jsonl", "output.jsonl.progress", "tuned.yaml"):
        shutil.copy(samples / name, checkpoints)
    summary = formats.batch(TREE, checkpoints)
    assert [summary[key] for key in ("resumed", "done", "failed", "complete")] == [2, 4, 2, True]
    assert_same_shape(samples / "batch-summary.json", summary)
    assert_same_shape(
        samples / "output.jsonl.progress", json.loads((checkpoints / "output.jsonl.progress").read_text())
    )

    before, after = ((folder / "output.jsonl").read_text().splitlines() for folder in (samples, checkpoints))
    assert after[:2] == before[:2]
    old, new = [json.loads(line) for line in before[:2]], [json.loads(line) for line in after[2:]]
    assert sorted(row["custom_id"] for row in new) == ["c", "d"]
    assert_kept(json_shape(old), json_shape(new))


def test_a_self_check_verdict_is_understood(samples, tmp_path):
    from trunkline_worker.startup.device.self_check import read_verdict

    assert read_verdict(samples / "self-check.json") == ""
    failed = json.loads((samples / "self-check.json").read_text()) | {"mismatch": "attention"}
    (tmp_path / "failed.json").write_text(json.dumps(failed))
    assert read_verdict(tmp_path / "failed.json") == "attention"
