"""Serves a shallow Llama with random weights through a real router and worker, from the first start on."""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from trunkline_kernels.reference.backend import TorchKernels
from trunkline_loadtest.bench.synthetic.random_models import DTYPE, RandomWeights, load_random
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, Sizes, verdict

# Its steps are so short that the host and the router decide its speed.
_MAX_LAYERS = 2
_SERVER_MODULES = ("trunkline_router.server", "trunkline_worker.server", "trunkline_loadtest.bench.driver")


def _write_model(sizes: Sizes, folder: Path, device: torch.device) -> None:
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    config = sizes.config("llama", num_hidden_layers=min(sizes.num_layers, _MAX_LAYERS), tie_word_embeddings=True)
    load_random(config, TorchKernels(device, DTYPE), weights := RandomWeights(device, keeps=True))
    tensors = {f"model.{name}": each.cpu() for name, each in weights.tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))

    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"w{index}" for index in range(sizes.vocab_size))]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words[: sizes.vocab_size])}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


async def _serve(plan: Plan, folder: Path, num_ranks: int, name: str) -> Finding:
    from trunkline_loadtest.bench.driver import drive
    from trunkline_loadtest.bench.processes import Program, local_servers, wait_until_serving
    from trunkline_loadtest.bench.synthetic.workloads import Workload
    from trunkline_loadtest.client.targets import open_target
    from trunkline_protos.transport.channels import Credentials

    sizes, began = plan.sizes, time.perf_counter()
    environment = {key: value for key, value in plan.environment.items() if not key.startswith(("TRUNKLINE_", "VLLM_"))}
    environment["TRUNKLINE_CACHE_DIR"] = str(plan.cache_dir.parent)
    async with local_servers(Program((sys.executable, "-m", "trunkline.attached"), environment), ["check"]) as servers:
        worker = servers.start_worker([str(folder)], *plan.worker_flags, f"--tensor-parallel-size={num_ranks}")
        router = servers.start_router([worker])
        await wait_until_serving(router, worker, 1)
        rates, start_seconds = {}, time.perf_counter() - began
        for protocol, address in (("gRPC", router.address), ("HTTP", router.http.root)):
            target = open_target(address, Credentials(servers.keys["check"]))
            for count in (1, sizes.full_batch):
                lengths = {"own_tokens": sizes.prompt_tokens, "output_tokens": sizes.output_tokens}
                workload = Workload(name="", num_requests=2 * count, concurrency=count, json_schema="", **lengths)
                prompts = workload.prompts(sizes.vocab_size, random.Random(protocol))
                run = await drive(target, str(folder), workload, prompts)
                rates[f"{protocol} with {count}"] = run.tokens_per_second
            await target.aclose()
        has_fallback = bool(await worker.total("kernel_fallback"))
        log = worker.log.splitlines()
    summary = f"started in {start_seconds:.0f} s; tokens a second by number of streams: "
    summary += ", ".join(f"{what} {rate:.0f}" for what, rate in rates.items())
    summary += "; a kernel fell back to torch, and the report has the worker's log" * has_fallback
    return verdict(name, not has_fallback, summary, start_seconds=start_seconds, log=log, **rates)


def _check(plan: Plan, num_ranks: int, name: str) -> Finding:
    if num_ranks > plan.driver.count():
        return Finding(name=name, status="skipped", summary=f"it needs {num_ranks} GPUs")
    try:
        for module in _SERVER_MODULES:
            import_module(module)
    except ModuleNotFoundError as error:
        return Finding(name=name, status="skipped", summary=f"the server needs the package {error.name}")
    with tempfile.TemporaryDirectory(dir=plan.cache_dir.parent) as folder:
        _write_model(plan.sizes, Path(folder), plan.driver.open(0).device)
        return asyncio.run(_serve(plan, Path(folder), num_ranks, name))


def checks(plan: Plan) -> Iterator[Check]:
    yield "one GPU", partial(_check, plan, 1)
    yield "two GPUs, with all-reduce", partial(_check, plan, 2)
