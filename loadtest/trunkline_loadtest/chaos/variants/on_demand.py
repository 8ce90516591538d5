"""Three language models behind --max-loaded-models 1, so that requests fail over to workers where theirs sleeps."""

from pathlib import Path

from trunkline_loadtest.chaos.variants.base import Setup, Variant


def _prepare(model: str, folder: Path) -> Setup:
    from trunkline_loadtest.chaos.hybrid import write_random_hybrid

    others = tuple(str(folder / f"random-hybrid-{seed}") for seed in (1, 2))
    for seed, other in enumerate(others, 1):
        write_random_hybrid(model, Path(other), seed)
    return Setup(
        model=model,
        more_models=others,
        worker_flags=("--max-loaded-models=1",),
        request_models=(model, *others),
        must_count=("model_wakes_total",),
    )


VARIANT = Variant(help="serves --model and two small random models with --max-loaded-models 1", prepare=_prepare)
