"""`trunkline bench isolation` on a real router and worker. A busy machine may miss its targets for time."""

import json

from tests.support import oneshots
from tests.support.checkpoints import make_checkpoint
from tests.support.processes import trunkline


def test_the_largest_requests_stay_within_their_memory_and_larger_ones_are_refused(tmp_path):
    model, embedder = make_checkpoint(tmp_path / "model"), oneshots.save_encoder(tmp_path / "embedder")
    shapes = "--shape=embed-long", "--shape=grpc-messages"
    result = trunkline("bench", "isolation", "--model", model, "--embedder", embedder, "--reranker=", *shapes, "--json")
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == bool(report["misses"])
    assert [miss for miss in report["misses"] if "CPU seconds" not in miss and "stalled" not in miss] == []

    values = {(each["scenario"], each["name"]): each["values"][0] for each in report["figures"]}
    assert values["grpc-messages, past limit", "status INVALID_ARGUMENT"] == 1
    assert values["embed-long, near limit", "status 200"] == 1
    assert values["embed-long, near limit", "added peak MB"] > 32  # The meter sees at least the body.
    assert values["embed-long, near limit", "longest gap seconds"] > 0


def test_a_requests_finished_scores_do_not_make_each_batch_take_new_memory(tmp_path):
    """Scores that stayed in torch's memory fragmented the heap, by 2 MB for each of these 2,048 documents."""
    model = make_checkpoint(tmp_path / "model")
    result = trunkline("bench", "isolation", "--model", model, "--embedder=", "--shape=rerank-documents", "--json")
    assert result.stdout, result.stderr
    values = {(each["scenario"], each["name"]): each["values"][0] for each in json.loads(result.stdout)["figures"]}
    assert values["rerank-documents, near limit", "status 200"] == 1
    assert values["rerank-documents, near limit", "added peak MB"] < 1000
