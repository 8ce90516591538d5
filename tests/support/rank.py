"""One rank of a group that loads model after model, since processes are slow to start. Rank 0 saves what came out."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from tests.support import CACHE_DIR, ROOT
from tests.support.engines import always_speculate, random_tokens, run, sequence
from tests.support.stand_in.gpu import StandInGpu, driver_of
from tests.support.vocabularies import VOCAB_SIZE
from trunkline.processes.ranks import RankMonitor
from trunkline_kernels.driver import DRIVER, Driver
from trunkline_worker import parallel
from trunkline_worker.config import EngineConfig, ProcessSlot
from trunkline_worker.models.shard import Shard
from trunkline_worker.parallel.group import Group
from trunkline_worker.startup.engine import load_model, serve_rank


class Parity:
    failed = is_busy = False
    masks_from = 0

    def mask(self, token_ids):
        return bytes([0b01010101 if token_ids[-1] % 2 else 0b10101010]) * 41

    def masks_after(self, drafts):
        return [self.mask([token]) for token in drafts]


def exercise(model):
    """Whole distributions, a shared prefix, chunks, preemption, penalties, a grammar and drafts, all in one batch."""
    shared, every = random_tokens(40), {"logprobs": VOCAB_SIZE}
    if model.images is not None:
        return _exercise_images(model)
    requests = [
        sequence(shared + random_tokens(30, 1), 20, prompt_logprobs=VOCAB_SIZE, **every),
        sequence(shared + random_tokens(9, 2), 30, temperature=0.9, seed=3, repetition_penalty=1.3, **every),
        sequence([*shared, 5, 6, 5, 6], 30, logit_bias=((5, 20.0), (6, 20.0)), **every),
        sequence(random_tokens(5, 4), 30, **every),
    ]
    requests[2].grammar = Parity()
    folders = model.adapter_sources.modules.values() if model.adapter_sources else ()
    for request, folder in zip(requests, folders, strict=False):
        request.adapter = model.read_adapter(folder)
        request.root_hash = request.adapter.digest.encode()
    always_speculate(model.engine)
    return run(model.engine, *requests), model.engine.scheduler.totals, model.revision


def _exercise_images(model):
    from tests.support.image_engines import ImageEngine  # It imports transformers, which most ranks never need.
    from tests.support.vision_models import random_image

    own, images = ImageEngine(Path(model.name), lambda _: model), (random_image(50, 30), random_image(20, 60))
    chats = (images[0], " and ", images[1]), (images[0], " alone")
    requests = [own.sequence(*parts, logprobs=VOCAB_SIZE) for parts in chats]
    return own.run(*requests, sequence(random_tokens(9), 9, logprobs=VOCAB_SIZE)), own.scheduler.totals, model.revision


def config_of(folder, options, **more):
    limits = {"kv_cache_tokens": 160, "max_num_batched_tokens": 32, "kv_cache_dtype": "float32", "threads": 1}
    return EngineConfig(str(folder), CACHE_DIR, **{"device": "cpu", **limits, **options, **more})


def driver_for(options):
    return Driver(lambda: 4, driver_of(StandInGpu()).open) if options.get("device") == "cuda:0" else DRIVER


def run_group(module, folder, models, width, depth, only_gloo):
    """`module` calls `main`."""
    (folder / "models").write_bytes(pickle.dumps(models))
    command = [sys.executable, "-m", module, folder, str(width), str(depth)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ONLY_GLOO": only_gloo}
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment) for rank in range(width * depth)]
    try:
        ranks[0].wait(400)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return pickle.loads((folder / "results").read_bytes())


def main(exercise, driver_for):
    width, depth, rank = map(int, sys.argv[2:])
    folder, shard = Path(sys.argv[1]), Shard(tensor_size=width, num_stages=depth, rank=rank)
    if os.environ.get("ONLY_GLOO"):  # As between machines.
        parallel.group.find_local_peers = lambda *_: {}
    group = Group(shard, f"file://{folder}/ranks", False, RankMonitor(lambda: False))
    sizes = {"tensor_parallel_size": shard.tensor_size, "pipeline_parallel_size": shard.num_stages}
    results = {}
    for name, (model, options) in pickle.loads((folder / "models").read_bytes()).items():
        config, driver = config_of(model, options, slot=ProcessSlot(rank=rank), **sizes), driver_for(options)
        if shard.rank:
            serve_rank(config, lambda *_: group, driver)
        else:
            results[name] = exercise(load_model(config, driver, lambda *_: group))
            group.post(None, range(1, group.size))
    if not shard.rank:
        (folder / "results").write_bytes(pickle.dumps(results))
    group.gather(None)
    os._exit(0)


if __name__ == "__main__":
    main(exercise, driver_for)
