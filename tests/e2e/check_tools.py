"""tune, --config, batch with its own server and bench quality, run as a user would on a tiny model."""

import json
import signal

import pytest
import torch
import yaml

from tests.support.checkpoints import make_checkpoint, reference_logprobs
from tests.support.processes import output_of, running, serving, trunkline
from trunkline_router.text.tokenizer import Tokenizer
from trunkline_worker.models.weights.source import ModelSource


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


def test_tune_writes_a_config_that_serves_and_tools_stop_cleanly(tiny, tmp_path):
    (fixed := tmp_path / "fixed.yaml").write_text("workers: 1\ndevice: cpu\nmax_num_batched_tokens: 64\n")
    options = "--ttft-p95 300s --seconds 0.2 --prompt-tokens 4 --output-tokens 2 --json".split()  # noqa: SIM905
    result = trunkline("tune", tiny, *options, "--config", fixed, "--output", tmp_path / "best.yaml")
    assert json.loads(result.stdout)["confirmed"]["point"]["requests"] > 0, result.stderr
    values = yaml.safe_load((tmp_path / "best.values.yaml").read_text())["worker"]
    assert (values["replicas"], values["extraArgs"]) == (1, ["--max-num-batched-tokens=64"])
    assert values["model"] == f"/models/{tiny.name}"
    with serving("--config", tmp_path / "best.yaml", "--itl-p95", "0.001ms", "--max-num-seqs", 2) as server:
        sweep = "bench", "sweep", server.address, "--prompt-tokens=4", "--seconds=0.5", "--concurrency=1" + ",2" * 200
        for arguments, seen, result in (
            ((*sweep, "--html", tmp_path / "report.html"), "2/201", "The sweep stopped early"),
            (("doctor", server.http_address, "--seconds=600"), "Watching: [1-9]", "Utilization"),
        ):
            with running(*arguments, ports=()) as tool:
                tool.wait_for(seen)
                tool.process.send_signal(signal.SIGINT)
                assert (tool.process.wait(120), result in tool.log, "Traceback" in tool.log) == (130, True, False)
        assert "--itl-p95 leaves prompts almost no time" in server.log
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_batch_with_a_server_of_its_own(tiny, tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\na,Hello\nb,\n")
    command = "batch", tmp_path / "in.csv", tmp_path / "out.jsonl", "--model", tiny, "--max-tokens", 3, "--json"
    (tmp_path / "serve.yaml").write_text("api-keys-file: keys\ntls-cert: cert\ntls-key: key\nmax-num-seqs: 2")
    summary = json.loads(trunkline(*command, "--raw", "--config", tmp_path / "serve.yaml").stdout)
    assert (summary["done"], summary["failed"], summary["complete"]) == (2, 1, True)


def test_quality_agrees_with_transformers(tiny, tmp_path):
    text, other = "The quick brown fox.\nIt jumps." * 5, make_checkpoint(tmp_path / "other", rms_norm_eps=0.1)
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    report = output_of("bench", "quality", tiny, "--text", tmp_path / "text", "--checkpoint", other, "--json")
    full, changed = json.loads(report)["results"]
    tokens = Tokenizer(ModelSource(str(tiny)).tokenizer_files()).encode(text, add_special_tokens=True)
    p, q = (reference_logprobs(folder, tokens)[:-1] for folder in (tiny, other))
    assert full["perplexity"] == pytest.approx(
        torch.nn.functional.nll_loss(p, torch.tensor(tokens[1:])).exp().item(), rel=1e-3
    )
    assert changed["kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=0.01)
    assert changed["top_1_agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item(), abs=0.02)
