"""More LoRA adapters than a worker holds, so that requests fail over to workers that must first load theirs."""

from pathlib import Path

from trunkline_loadtest.chaos.variants.base import Setup, Variant

_RANKS = (4, 8, 16, 16, 8, 4)


def _prepare(model: str, folder: Path) -> Setup:
    from trunkline_loadtest.bench.synthetic.adapters import linear_modules, write_random_adapter
    from trunkline_loadtest.bench.throughput import read_shape

    shape, names = read_shape(model), [f"adapter-{index}" for index in range(len(_RANKS))]
    modules = linear_modules(shape)
    for seed, (name, rank) in enumerate(zip(names, _RANKS, strict=True)):
        write_random_adapter(shape, folder / name, rank=rank, seed=seed, modules=modules)
    return Setup(
        model=model,
        worker_flags=("--enable-lora", f"--lora-dir={folder}", "--max-loras=2", "--max-cpu-loras=3"),
        request_models=(model, *names),
        must_count=("lora_loads_total", "lora_slot_evictions_total"),
    )


VARIANT = Variant(help="mixes --model with six random LoRA adapters, of which a batch has two", prepare=_prepare)
