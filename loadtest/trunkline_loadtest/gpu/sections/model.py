"""Runs a Llama with random weights on the real scheduler and GPU runner, and compares it with transformers."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import transformers

from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_loadtest.bench.synthetic.random_models import DTYPE, RandomWeights, Server, load_random
from trunkline_loadtest.gpu.engines import GREEDY, busy_share, decode_speed, start
from trunkline_loadtest.gpu.plan import (
    Check,
    Finding,
    Plan,
    Sizes,
    against_target,
    measure_bandwidth,
    measured,
    verdict,
)
from trunkline_worker.core.step import Sampling
from trunkline_worker.models.weights.precision import Precision

_BANDWIDTH_TARGET, _BUSY_TARGET = 0.8, 0.95
_LOGIT_SPREAD = 1.28  # The logits' standard deviation. A wrong token's logprob is then off by several units.
_MAX_LOGPROB_ERROR = 0.3  # The largest mean error that rounding can explain.
_MAX_PROFILED_STEPS = 32  # Reading a profile takes far longer than making it.


def _make_reference(sizes: Sizes, device: torch.device) -> Any:
    spread = _LOGIT_SPREAD * (sizes.num_heads * sizes.head_dim) ** -0.5
    config = transformers.AutoConfig.for_model(**sizes.config("llama", initializer_range=spread, eos_token_id=None))
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()


def _agreement(name: str, server: Server, sizes: Sizes, reference: Any) -> Finding:
    """Generate three sequences, so that the CUDA graph's batch is padded, and rescore them with transformers."""
    first, errors = sizes.prompt_tokens, []
    sequences = [server.add(server.prompt(first), sizes.output_tokens, Sampling(logprobs=0)) for _ in range(3)]
    outputs = server.finish()
    for sequence in sequences:
        tokens = torch.tensor(sequence.token_ids, device=reference.device)
        expected = reference(tokens[None]).logits[0, first - 1 : -1].float().log_softmax(dim=1)
        found = [entry.logprob for output in outputs if output.sequence_id == sequence.id for entry in output.logprobs]
        errors.append((expected.gather(1, tokens[first:, None])[:, 0].cpu() - torch.tensor(found)).abs())
    error = float(torch.cat(errors).mean())
    return verdict(name, error <= _MAX_LOGPROB_ERROR, f"logprobs differ by {error:.3g} on average", error=error)


def _reference_speed(reference: Any, sizes: Sizes, count: int) -> float:
    """transformers' decode speed in tokens a second, with the time to the first token subtracted."""
    prompts = torch.randint(sizes.vocab_size, (count, sizes.prompt_tokens), device=reference.device)

    def seconds(num_tokens: int) -> float:
        began = time.perf_counter()
        reference.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=num_tokens).cpu()
        return time.perf_counter() - began

    seconds(2)
    return count * (sizes.output_tokens - 1) / (seconds(sizes.output_tokens) - seconds(1))


def _busy(server: Server, sizes: Sizes, is_mixed: bool, name: str) -> Finding:
    """A mixed step has half a batch of decoding sequences, and one new prompt."""
    server.prefill(sizes.decode_batch // 2 if is_mixed else 1, sizes.prompt_tokens, sizes.output_tokens, GREEDY)
    prompts = [server.prompt(sizes.prompt_tokens) for _ in range(min(_MAX_PROFILED_STEPS, sizes.output_tokens // 2))]

    def steps() -> None:
        for prompt in prompts:
            if is_mixed:
                server.add(prompt, 1, GREEDY)
            server.engine.step()

    share = busy_share(server.model.kernels.device, steps)
    server.finish()
    return against_target(name, share, _BUSY_TARGET, "mixed steps" if is_mixed else "decode")


def checks(plan: Plan) -> Iterator[Check]:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would build a new plan for every context length.
    sizes, gpu = plan.sizes, plan.driver.open(0)
    bandwidth = measure_bandwidth(gpu, sizes)
    reference = _make_reference(sizes, gpu.device)
    tensors = {name.removeprefix("model."): tensor for name, tensor in reference.state_dict().items()}
    kernels = CudaKernels(gpu, DTYPE, plan.cache_dir)
    model = load_random(reference.config.to_dict(), kernels, RandomWeights(gpu.device, tensors))
    server = cache(partial(start, plan, gpu, model, sizes.decode_batch))
    on_torch = replace(model, kernels=TorchKernels(gpu.device, DTYPE))
    fallback = cache(partial(start, plan, gpu, on_torch, sizes.decode_batch))

    def weight_traffic(name: str) -> Finding:
        share = decode_speed(server(), sizes, 1) * model.costs.step_bytes(Precision(DTYPE)) / bandwidth
        return against_target(name, share, _BANDWIDTH_TARGET, "the bandwidth, in weights read")

    def compare_speeds(count: int, name: str) -> Finding:
        rates = {"kernels": decode_speed(server(), sizes, count), "torch path": decode_speed(fallback(), sizes, count)}
        rates["transformers"] = _reference_speed(reference, sizes, count)
        return measured(name, ", ".join(f"{who} {rate:.1f}" for who, rate in rates.items()), **rates)

    yield "the kernels agree with transformers", lambda name: _agreement(name, server(), sizes, reference)
    yield "decode, batch 1", weight_traffic
    yield "GPU busy", lambda name: _busy(server(), sizes, False, name)
    yield "GPU busy, mixed steps", lambda name: _busy(server(), sizes, True, name)
    yield "the torch path agrees with transformers", lambda name: _agreement(name, fallback(), sizes, reference)
    for count in (1, sizes.decode_batch):
        yield f"tokens a second, batch {count}", partial(compare_speeds, count)
