"""Times what can slow a whole step of a random Llama: penalties, speculation, int4 weights and --batch-invariant."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.operands import PAGE_SIZE
from trunkline_loadtest.bench.overhead.gpu_step import COSTLY_SAMPLING
from trunkline_loadtest.bench.synthetic.random_models import DTYPE, Server, load_random
from trunkline_loadtest.gpu.engines import REPETITIVE, decode_speed, speeds, start, step_times
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, Sizes, against_target, measured, verdict
from trunkline_worker.core.speculative.drafters import NgramDrafter
from trunkline_worker.core.speculative.speculation import Speculator
from trunkline_worker.core.step import Logprob, Sampling

_INVARIANT_TARGET = 0.85


def _speculate(server: Server) -> None:
    speculator = Speculator(NgramDrafter(), step_times(server), context_weight=0, runner_looks_up=True)
    server.engine.scheduler.speculator = speculator


def _same_bits(server: Server, sizes: Sizes, name: str) -> Finding:
    prompt = server.prompt(sizes.prompt_tokens + PAGE_SIZE)
    sampling = Sampling(temperature=1, logit_bias=((5, 20.0), (6, 19.0)), frequency_penalty=0.01, logprobs=5)

    def logprobs(num_others: int, root_hash: bytes) -> list[Logprob]:
        for _ in range(num_others):
            server.add(server.prompt(sizes.prompt_tokens - 1), sizes.output_tokens, sampling)
        own = server.add(prompt, sizes.output_tokens, sampling, root_hash)
        return [entry for each in server.finish() if each.sequence_id == own.id for entry in each.logprobs]

    alone = logprobs(0, b"alone")
    found = {"batched and chunked": logprobs(sizes.decode_batch - 1, b"batched"), "cached": logprobs(0, b"alone")}
    _speculate(server)
    found["speculated"] = logprobs(0, b"speculated")
    server.engine.scheduler.speculator = None
    differing = [path for path, each in found.items() if each != alone]
    return verdict(name, not differing, f"they differ when {', '.join(differing)}" if differing else ", ".join(found))


def checks(plan: Plan) -> Iterator[Check]:
    sizes, gpu = plan.sizes, plan.driver.open(0)
    make_kernels = partial(CudaKernels, gpu, DTYPE, plan.cache_dir)
    model = load_random(sizes.config("llama"), make_kernels())
    plain = cache(partial(start, plan, gpu, model, sizes.full_batch))

    @cache
    def invariant() -> Server:
        return start(plan, gpu, replace(model, kernels=make_kernels(batch_invariant=True)), sizes.decode_batch)

    @cache
    def int4() -> Server:
        quantized = load_random(sizes.config("llama"), make_kernels(), quantization="int4")
        return start(plan, gpu, quantized, sizes.full_batch // 2)

    def penalties(name: str) -> Finding:
        settings = Sampling(temperature=COSTLY_SAMPLING.temperature, top_p=COSTLY_SAMPLING.top_p), COSTLY_SAMPLING
        without, edited = (decode_speed(plain(), sizes, sizes.full_batch, each) for each in settings)
        summary = f"{edited:.0f} tokens a second; without them, {without:.0f}"
        return measured(name, summary, tokens_per_second=edited, without=without)

    def speculation(name: str) -> Finding:
        without = decode_speed(plain(), sizes, 1, REPETITIVE)
        _speculate(plain())
        rate = decode_speed(plain(), sizes, 1, REPETITIVE)
        plain().engine.scheduler.speculator = None
        summary = f"{rate:.0f} tokens a second when every draft is right; without drafts, {without:.0f}"
        return measured(name, summary, tokens_per_second=rate, without=without)

    def cost_of_invariance(name: str) -> Finding:
        usual = speeds(plain(), sizes)
        shares = {what: rate / usual[what] for what, rate in speeds(invariant(), sizes).items()}
        each = ", ".join(f"{what} {share:.0%}" for what, share in shares.items())
        return against_target(name, min(shares.values()), _INVARIANT_TARGET, f"the usual speed ({each})", **shares)

    def int4_speed(count: int, target: float, name: str) -> Finding:
        rate, usual = (decode_speed(each(), sizes, count) for each in (int4, plain))
        return against_target(name, rate / usual, target, "bfloat16's speed", tokens_per_second=rate)

    yield f"penalties, biases and bad words, batch {sizes.full_batch}", penalties
    yield "n-gram speculation, batch 1", speculation
    yield "int4 weights, batch 1", partial(int4_speed, 1, 2)
    yield f"int4 weights, batch {sizes.full_batch // 2}", partial(int4_speed, sizes.full_batch // 2, 1)
    int4.cache_clear()
    yield "--batch-invariant gives the same bits", lambda name: _same_bits(invariant(), sizes, name)
    yield "--batch-invariant's speed", cost_of_invariance
