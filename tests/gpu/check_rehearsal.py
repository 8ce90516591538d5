"""`make gpu-check` at tiny sizes, without the packages that a bare GPU machine lacks."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import CACHE_DIR, ROOT
from tests.support.stand_in.gpu import StandInGpu, driver_of
from trunkline_kernels.cases.common import QUANTIZED_CASES
from trunkline_kernels.cuda.checks import expert_cases, lora_cases
from trunkline_loadtest.gpu import report
from trunkline_loadtest.gpu.plan import Plan, Sizes, attempt, verdict
from trunkline_loadtest.gpu.sections import primitives, serving
from trunkline_loadtest.gpu.variants import needed_variants

pytestmark = pytest.mark.xdist_group("rehearsal")  # Groups start first, and this one is long.

ABSENT = ["aiohttp", "google.rpc", "grpc_health", "grpc_reflection", "grpc_tools", "opentelemetry", "psutil", "uvloop"]
ABSENT += ["llguidance", "msgspec", "pyarrow"]
TINY = Sizes(
    dtypes=(torch.bfloat16,),
    head_dims=(64,),
    rare_head_dims=(),
    num_layers=1,
    num_heads=2,
    num_kv_heads=1,
    head_dim=64,
    intermediate_size=64,
    num_experts=3,
    experts_per_token=2,
    expert_size=16,
    vocab_size=200,
    decode_batch=2,
    decode_context=32,
    full_batch=4,
    long_context=64,
    short_chunk=16,
    product_rows=(1, 16),
    step_tokens=4,
    recurrent_head_dim=32,
    prefill_tokens=16,
    prompt_tokens=3,
    output_tokens=4,
    bandwidth_bytes=1 << 16,
    repeats=1,
)


def run_bare(folder, *arguments):
    """sitecustomize reaches the child processes too."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(":"),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    return subprocess.run(arguments, env=environment, cwd=ROOT, capture_output=True, text=True)


def statuses(path):
    sections = json.loads(path.read_text())["sections"]
    targets = {"met": "target", "missed": "target"}  # Which of the two depends on the machine.
    return {name: [targets.get(each["status"], each["status"]) for each in found] for name, found in sections.items()}


def test_every_section_runs(tmp_path):
    assert "ModuleNotFoundError" in run_bare(tmp_path, sys.executable, "-c", "import psutil").stderr
    result = run_bare(tmp_path, sys.executable, __file__, tmp_path / "report.json")
    assert result.returncode == 0, result.stdout + result.stderr
    found = statuses(tmp_path / "report.json")
    assert found["primitives"] == ["measured", *["passed"] * 4]
    assert set(found["kernels, torch.bfloat16, head 64"]) == set(found["latent attention"]) == {"passed"}
    assert (tmp_path / "report.json").read_text().count('"name": "ContextCase(') == 2
    assert found["quantised"] == ["passed"] * (len(QUANTIZED_CASES) + 2) + ["measured"] * 10
    assert found["experts"] == ["passed"] * len(expert_cases(is_quantized=True)) + ["measured"] * 4
    assert found["hybrid"] == ["passed"] * 3 + ["measured"]
    assert found["lora"] == ["passed"] * len(lora_cases()) + ["measured"] * 6
    assert found["model"] == ["passed", *["target"] * 3, "passed", "measured", "measured"]
    assert found["attention"] == ["measured", "target", "target", *["measured"] * 4]
    assert found["steps"] == ["measured", "measured", "target", "target", "passed", "target"]
    assert found["draft model"] == ["passed", "measured"]
    assert found["serving"] == ["skipped"] * 2


def test_it_serves_through_the_router_where_the_packages_are_present():
    flags = "--device=cpu", "--kernels=torch", "--threads=1"
    plan = Plan(driver_of(StandInGpu()), TINY, CACHE_DIR / "kernels", dict(os.environ), flags)
    served, on_two_gpus = (check(name) for name, check in serving.checks(plan))
    assert (served.status, on_two_gpus.status) == ("passed", "skipped")
    assert min(served.values[f"{protocol} with 4"] for protocol in ("gRPC", "HTTP")) > 0


def test_the_command_says_when_there_is_no_gpu(tmp_path):
    result = run_bare(tmp_path, "make", "gpu-check", "ARGS=", f"GPU_PYTHON={sys.executable}")
    assert result.returncode != 0
    assert "needs a GPU" in result.stderr


def passes(name):
    return verdict(name, True, "")


def troubled_checks():
    faults = []

    def uses_the_gpu(name):
        """After an illegal address, a CUDA context fails every call."""
        if faults:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return passes(name)

    return [
        ("first", passes),
        ("raises", lambda name: 1 / 0),
        ("crashes", lambda name: os._exit(1)),
        ("faults", lambda name: uses_the_gpu(faults.append(name))),
        ("last", uses_the_gpu),
    ]


def test_a_crash_or_a_cuda_error_costs_only_its_own_check(tmp_path):
    chosen = [("troubled", 600, troubled_checks), ("no set-up", 600, partial(os._exit, 1))]
    assert not report.run(Plan(None, TINY, tmp_path), tmp_path / "report.json", chosen)
    expected = {"troubled": ["passed", *["FAILED"] * 3, "passed"], "no set-up": ["FAILED"]}
    assert statuses(tmp_path / "report.json") == expected


def meets_the_other(pipe, end):
    """Opening a pipe blocks until its other end is opened too, so these end only if they run together."""
    os.close(os.open(pipe, end))
    return [("met", passes)]


def test_untimed_sections_run_together(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    chosen = [(f"kernels, {end}", 300, partial(meets_the_other, pipe, end)) for end in (os.O_RDONLY, os.O_WRONLY)]
    assert report.run(Plan(None, TINY, tmp_path), tmp_path / "report.json", chosen, num_cores=2)
    assert list(statuses(tmp_path / "report.json").values()) == [["passed"]] * 2


def test_a_cores_share_is_compiled_to_machine_code_for_the_card(tmp_path):
    needed = needed_variants(Sizes())
    index = [each.name for each in needed].index("copy_snapshots")
    report._compile(Plan(driver_of(StandInGpu()), Sizes(), tmp_path), index, len(needed))
    assert [path.name for path in tmp_path.glob("*/*.cubin")] == ["copy_snapshots.sm_90.cubin"]


def test_nothing_starts_that_could_pass_the_deadline(tmp_path):
    seconds_left = iter([700, 700, 600, 600]).__next__
    chosen = [("cut short", 600, troubled_checks), ("not started", 600, troubled_checks)]
    assert report.run(Plan(None, TINY, tmp_path), tmp_path / "report.json", chosen, seconds_left)
    assert statuses(tmp_path / "report.json") == {"cut short": ["passed", "skipped"], "not started": ["skipped"]}


def test_the_probes_notice_a_wrong_layout(tmp_path):
    gpu = StandInGpu(edit=lambda binary: binary.ptx.replace(".trans", "").replace("lg2", "ex2"))
    checks = primitives.checks(Plan(driver_of(gpu), TINY, tmp_path))
    assert [attempt(*each).status for each in checks[1:]] == ["FAILED"] * 4


if __name__ == "__main__":
    plan = Plan(driver_of(StandInGpu()), TINY, Path(sys.argv[1]).parent)
    # The first section compiles its probes from nothing. The others share the kernels that the other tests compile.
    sections = [report.sections(plan)[0], *report.sections(replace(plan, cache_dir=CACHE_DIR / "kernels"))[1:]]
    unhurried = [(name, 600, work) for name, _, work in sections]
    sys.exit(not report.run(plan, Path(sys.argv[1]), unhurried))
