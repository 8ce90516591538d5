"""Tests the settings of config.pbtxt that only tune a model."""

import numpy as np
import onnxruntime
import pytest

from tests.support import oneshots
from tests.support.repositories import CONTEXT, declare, save_config
from trunkline_worker.oneshot.backends.onnx import session_options
from trunkline_worker.oneshot.loading import hints
from trunkline_worker.oneshot.loading.repository import read_config

SIGNATURE = "max_batch_size: 4\n" + declare("input", "x", "INT64", [-1]) + declare("output", "y", "FP32", [-1])
WARM_UP = 'model_warmup { name: "a" batch_size: 1 inputs { key: "x" value { dims: 2 zero_data: true } } }'
ACCELERATOR = 'optimization { execution_accelerators { %s_execution_accelerator { name: "%s" } } }'


def parameter(name, value):
    return f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\n'


@pytest.mark.parametrize(
    ("hint", "note"),
    [
        ("optimization { graph { level: -1 } }", None),
        ("dynamic_batching { preserve_ordering: true }", None),
        ("batch_input: [] model_transaction_policy { decoupled: false }", None),
        (WARM_UP, "model_warmup"),
        ("response_cache { enable: true }", "response_cache"),
        ("optimization { cuda { graphs: true } priority: PRIORITY_MAX }", "optimization.priority; optimization.cuda"),
        ("instance_group { kind: KIND_GPU gpus: [0, 1] }", "instance_group's devices (it runs on cpu)"),
        (ACCELERATOR % ("gpu", "tensorrt"), "the accelerator 'tensorrt' (it runs on the CPU)"),
        (ACCELERATOR % ("cpu", "openvino"), "the accelerator 'openvino'"),
        (parameter("cudnn_conv_algo_search", "1"), "the parameter 'cudnn_conv_algo_search'"),
        ("dynamic_batching { default_queue_policy { timeout_action: DELAY } }", "timeout_action DELAY"),
    ],
)
def test_a_hint_is_applied_or_noted_and_the_answer_is_the_same(tmp_path, caplog, hint, note):
    oneshots.save_onnx(tmp_path / "squares/1/model.onnx")
    save_config(tmp_path / "squares", SIGNATURE + hint)
    backend = oneshots.load(repository=tmp_path)[0].backend
    assert backend.run([backend.prepare({"x": np.array([[2, 3]])}, False)[0].payload])[0]["y"].tolist() == [[4, 9]]
    assert f"squares: hints that are not applied: {note}" in caplog.text if note else "hints" not in caplog.text


@pytest.mark.parametrize(("asked", "threads"), [(1, 1), (0, 2), (64, 2)])
def test_onnx_runtimes_options_are_applied_within_the_workers_threads(tmp_path, asked, threads):
    values = {
        "intra_op_thread_count": asked,
        "inter_op_thread_count": asked,
        "execution_mode": 1,
        "enable_mem_arena": 0,
    }
    save_config(tmp_path, "optimization { graph { level: -1 } }" + "".join(parameter(*each) for each in values.items()))
    config = read_config(tmp_path)
    options = session_options(hints.apply_hints(config, hints.ONNX, CONTEXT), config)
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (threads, threads)
    assert (options.enable_cpu_mem_arena, options.enable_mem_pattern) == (False, True)
