"""Loads and drives a worker's engine on the stand-in GPU."""

from unittest.mock import patch

import torch

from tests.support import CACHE_DIR
from tests.support.engines import random_tokens, sequence
from tests.support.stand_in.gpu import driver_of
from trunkline_worker.config import EngineConfig
from trunkline_worker.startup import rank
from trunkline_worker.startup.engine import load_model


def load_on(gpu, model, cache_dir=CACHE_DIR, **options):
    """A self-check, if one is due, gets a copy of `gpu` in its own process.

    Each graph costs an interpreted pass, so there are only two: for a full decode batch, and for the largest step.
    """
    defaults = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 96, "threads": 1}
    with patch.object(rank, "bucket_sizes", _two_buckets):
        return load_model(EngineConfig(str(model), cache_dir, **defaults | options), driver_of(gpu))


def _two_buckets(limits):
    return {min(limits.max_num_seqs, limits.max_num_batched_tokens), limits.max_num_batched_tokens}


def requests():
    """Three, so that decode is padded to four: a shared prefix, chunked prompts, page edges, and every sampler path."""
    shared = random_tokens(20)  # With these seeds no greedy choice is a near tie, which float16 could turn.
    edits = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": ((9, 2.0),)}
    return [
        sequence(shared + random_tokens(25, 18), 9, logprobs=2),
        sequence(shared + random_tokens(8, 2), 9, temperature=0.8, top_k=30, top_p=0.9, seed=5, **edits),
        sequence(random_tokens(11, 9), 12, logprobs=0, prompt_logprobs=1),
    ]


def logprobs_of(outcomes):
    return torch.tensor([entry.logprob for each in outcomes for entry in each.prompt_logprobs + each.logprobs])
