"""Checks and times a random Llama whose runner also runs a draft model of a sixteenth of its layers."""

from collections.abc import Iterator

from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_loadtest.bench.synthetic.random_models import DTYPE, Server, load_random
from trunkline_loadtest.gpu.engines import REPETITIVE, decode_speed, start, step_times
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, measured, verdict
from trunkline_worker.core.speculative.drafters import DeviceDrafter
from trunkline_worker.core.speculative.speculation import Speculator, StepTimes
from trunkline_worker.core.step import Logprob, Sampling
from trunkline_worker.runtime.gpu.runner import GpuRunner

_SEQUENCES = 3
# Two tokens are far likelier than the rest, so two unrelated models agree often, but not always.
_TWO_TOKENS = Sampling(temperature=1, logit_bias=((5, 20.0), (6, 19.0)), frequency_penalty=0.01, logprobs=1)


def _speculator(draft: Server, target_times: StepTimes, draft_times: StepTimes) -> Speculator:
    scheduler, config = draft.engine.scheduler, draft.model.config
    drafter = DeviceDrafter(
        runner=draft.engine.runner,
        cache=scheduler.cache,
        step_times=draft_times,
        max_num_seqs=scheduler.config.max_num_seqs,
        max_num_batched_tokens=scheduler.config.max_num_batched_tokens,
        max_model_len=config.max_positions,
        vocab_size=config.vocab_size,
    )
    return Speculator(drafter, target_times, context_weight=0, runner_looks_up=True)


def checks(plan: Plan) -> Iterator[Check]:
    sizes, gpu = plan.sizes, plan.driver.open(0)

    def load(num_layers: int, *, batch_invariant: bool) -> Server:
        kernels = CudaKernels(gpu, DTYPE, plan.cache_dir, batch_invariant=batch_invariant)
        model = load_random(sizes.config("llama", num_hidden_layers=num_layers), kernels)
        return start(plan, gpu, model, _SEQUENCES)

    draft = load(max(1, sizes.num_layers // 16), batch_invariant=False)
    target = load(sizes.num_layers, batch_invariant=True)
    scheduler, runners = target.engine.scheduler, (target.engine.runner, draft.engine.runner)
    assert isinstance(runners[0], GpuRunner)
    assert isinstance(runners[1], GpuRunner)
    runners[0].draft_with(runners[1])

    def same_bits(name: str) -> Finding:
        prompts = [target.prompt(sizes.prompt_tokens + index) for index in range(_SEQUENCES)]

        def logprobs(speculator: Speculator | None, root_hash: bytes) -> list[list[Logprob]]:
            scheduler.speculator = speculator
            ids = [target.add(prompt, sizes.output_tokens, _TWO_TOKENS, root_hash).id for prompt in prompts]
            outputs = target.finish()
            return [[entry for each in outputs if each.sequence_id == own for entry in each.logprobs] for own in ids]

        always = _speculator(draft, StepTimes((1, 2), (1, 1.01)), StepTimes((1, 2), (0.01, 0.01)))
        is_same = logprobs(None, b"plain") == logprobs(always, b"speculated")
        accepted, drafted = scheduler.totals.accepted_draft_tokens, scheduler.totals.draft_tokens
        summary = f"{accepted} of {drafted} draft tokens accepted" + "; the logprobs differ" * (not is_same)
        return verdict(name, is_same and drafted > 0, summary, accepted=accepted, drafted=drafted)

    def speed(name: str) -> Finding:
        scheduler.speculator = None
        without = decode_speed(target, sizes, 1, REPETITIVE)
        scheduler.speculator = _speculator(draft, step_times(target), step_times(draft))
        rate = decode_speed(target, sizes, 1, REPETITIVE)
        summary = f"{rate:.0f} tokens a second when every draft is right; without drafts, {without:.0f}"
        return measured(name, summary, tokens_per_second=rate, without=without)

    yield "the same bits, with --batch-invariant", same_bits
    yield "batch 1, with --batch-invariant", speed
