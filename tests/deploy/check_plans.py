"""The Helm values of `trunkline doctor --model` start the same workers as its command line."""

import shlex
import textwrap

import pytest
import yaml

from tests.deploy.tools import render
from tests.support import CACHE_DIR
from tests.support.plans import LLAMA_8B, LLAMA_70B, LLAMA_405B, TINY, doctor
from trunkline.main import parse_arguments

FLAGS = "device dtype quantization kv_cache_dtype tensor_parallel_size pipeline_parallel_size max_num_seqs itl_p95"


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (LLAMA_8B | {"torch_dtype": "float32"}, "--gpu L4 --rate 90 --itl-p95 250.5ms --gpu-memory-utilization 0.85"),
        (LLAMA_70B, "--gpu L40S --rate 3"),
        (LLAMA_405B, "--gpu H100 --quantization none --rate 150"),
        (TINY, "--device cpu --threads 1 --rate 0.001"),
    ],
)
def test_the_printed_values_render_the_printed_command(tmp_path, monkeypatch, config, flags):
    monkeypatch.setenv("TRUNKLINE_CACHE_DIR", str(CACHE_DIR))
    _, summary, command, values, *_ = doctor(tmp_path, config, f"{flags} --context 200")[1].split("\n\n")
    expected = parse_arguments(shlex.split(command.splitlines()[1])[1:])
    objects = render(yaml.safe_load(textwrap.dedent(values.partition("\n")[2])))
    devices = 0
    for (kind, name), each in objects.items():
        if kind in ("Deployment", "StatefulSet") and "-worker-" in name:
            (container,) = each["spec"]["template"]["spec"]["containers"]
            found = parse_arguments([word.replace("$(NODE_RANK)", "0") for word in container["args"]])
            for flag in (*FLAGS.split(), "threads", "gpu_memory_utilization"):
                assert getattr(found, flag) == getattr(expected, flag)
            devices += each["spec"]["replicas"] * container["resources"]["limits"].get("nvidia.com/gpu", 1)
    assert devices == int(summary.split()[0])
