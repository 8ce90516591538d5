"""Whole command lines in the style of vLLM's recipes and of Kubernetes manifests, with only the command changed."""

import shlex

import pytest

from trunkline.commands.worker import worker_config
from trunkline.main import parse_arguments
from trunkline.options.command_line import UsageError

TOOLS = "--enable-auto-tool-choice --tool-call-parser"
# Each line, and the context length that it must give.
LINES = {
    f"Qwen/Qwen3-8B --max-model-len 16384 {TOOLS} hermes --reasoning-parser qwen3": 16384,
    "Qwen/Qwen3-32B-AWQ -q awq_marlin --dtype half --gpu-memory-utilization 0.93 --max-model-len 24k": 24000,
    "Qwen/Qwen3-14B --max-model-len 64K --hf-overrides.rope_scaling.rope_type yarn "
    "--hf-overrides.rope_scaling.factor 2.0": 65536,
    f"Qwen/Qwen3-Coder-30B-A3B-Instruct -tp 2 --enable-expert-parallel {TOOLS} qwen3_coder": None,
    "Qwen/Qwen3-Next-80B-A3B-Instruct --tensor-parallel-size 4 --no-enable-prefix-caching "
    """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 1}'""": None,
    "--model Qwen/Qwen2.5-7B-Instruct --host 0.0.0.0 --port 8080 --served-model-name chat default": None,
    "--model=meta-llama/Llama-3.1-8B-Instruct --max_model_len=8192 --max_num_seqs=48 --disable-log-requests": 8192,
    f"meta-llama/Llama-3.3-70B-Instruct -tp 4 -pp 2 --kv-cache-dtype fp8 {TOOLS} llama3_json": None,
    "meta-llama/Llama-3.2-3B-Instruct --enforce-eager --enable-chunked-prefill --max-num-batched-tokens 2048": None,
    f"openai/gpt-oss-20b --async-scheduling {TOOLS} openai --reasoning-parser openai_gptoss": None,
    """openai/gpt-oss-120b -tp 2 --compilation-config '{"cudagraph_mode": "PIECEWISE"}' --stream-interval 10""": None,
    """google/gemma-3-12b-it --limit-mm-per-prompt '{"image": 0}' --dtype bfloat16 --max-model-len auto""": None,
    f"google/gemma-4-31B-it -tp 2 {TOOLS} gemma4 --reasoning-parser gemma4 --max-model-len 32K": 32768,
    f"zai-org/GLM-4.5-Air --tensor-parallel-size 4 {TOOLS} glm45 --reasoning-parser glm45": None,
    f"MiniMaxAI/MiniMax-M2 --trust-remote-code -tp 4 {TOOLS} minimax_m2 --reasoning-parser minimax_m2": None,
    f"deepseek-ai/DeepSeek-V3.1 -dp 8 --enable-expert-parallel {TOOLS} deepseek_v31 --trust_remote_code": None,
    "mistralai/Ministral-3-8B-Instruct-2512 --tokenizer_mode mistral --config_format mistral --load_format mistral "
    f"{TOOLS} mistral": None,
    "microsoft/Phi-4-mini-instruct --revision main --download-dir /models --generation-config vllm --seed 7": None,
    "meta-llama/Llama-3.1-8B-Instruct --enable-lora --lora-modules a=/a b=org/b --fully-sharded-loras": None,
}
REFUSED = {
    "Qwen/Qwen3-4B --max-model-len 4096 --api-key token-0123456789abcdef": "VLLM_API_KEY",
    "meta-llama/Llama-3.1-8B-Instruct --enable-lora --lora-modules sql=/adapters/sql --lora-dtype float16": "--dtype",
}


@pytest.mark.parametrize(("line", "context"), LINES.items(), ids=lambda each: str(each)[:40])
def test_a_line_gives_a_workers_config(line, context):
    args = parse_arguments(["serve", *shlex.split(line)])
    (model,) = args.models
    assert "/" in model
    assert worker_config(args).engine.max_model_len == context


@pytest.mark.parametrize(("line", "replacement"), REFUSED.items(), ids=lambda each: each[:40])
def test_a_refused_line_names_the_replacement(line, replacement):
    with pytest.raises(UsageError, match=replacement):
        parse_arguments(["serve", *shlex.split(line)])
