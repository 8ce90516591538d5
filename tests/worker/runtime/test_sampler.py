"""Sampling on fixed logits, with each implementation of the kernels."""

import math

import pytest
import torch
from transformers.generation import logits_process

from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.operands import INVALID_TOKEN
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.core.step import NewSequence, Sampling
from trunkline_worker.runtime.sampler import Sampler

VOCAB = 53
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(1)) * 2


@pytest.fixture(scope="module")
def implementations(kernel_cache):
    return {"numba": CpuKernels(2, kernel_cache), "torch": TorchKernels(torch.device("cpu"), torch.float32)}


@pytest.fixture(params=["numba", "torch"])
def kernels(request, implementations):
    return implementations[request.param]


def sample(kernels, logits, settings, prompt=(0,), output=()):
    history = [*prompt, *output]
    table = torch.tensor([[*history, 0]] * len(settings), dtype=torch.int32)
    targets = [
        (NewSequence(row=row, token_ids=(), num_prompt_tokens=len(prompt), sampling=each), len(history))
        for row, each in enumerate(settings)
    ]
    return Sampler(kernels, table).sample(logits.expand(len(settings), -1).contiguous(), targets).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 3, "top_k": 20, "top_p": 0.6},
    ],
)
def test_the_distribution_is_that_of_transformers(kernels, options):
    options = {"temperature": 1, **options}
    scores = LOGITS[None] / options["temperature"]
    for name, warper in (("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        if name in options:
            scores = getattr(logits_process, f"{warper}LogitsWarper")(options[name])(None, scores)
    draws = 20_000
    expected = scores[0].softmax(0) * draws
    tokens = sample(kernels, LOGITS, [Sampling(seed=seed, **options) for seed in range(draws)])
    found = torch.tensor(tokens).bincount(minlength=VOCAB)
    assert not found[expected == 0].any()
    assert ((found - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


def test_implementations_draw_the_same_tokens(implementations):
    settings = [Sampling(temperature=1.5, top_p=0.95, seed=seed - 100, choice=seed % 3) for seed in range(300)]
    assert sample(implementations["numba"], LOGITS, settings) == sample(implementations["torch"], LOGITS, settings)


def test_noise_differs_by_seed_choice_and_position(kernels):
    flat = torch.zeros(50_000)
    tokens = sample(
        kernels,
        flat,
        [
            Sampling(temperature=1.0, seed=0),
            Sampling(temperature=1.0, seed=7),
            Sampling(temperature=1.0, seed=0, choice=1),
        ],
    )
    tokens += sample(kernels, flat, [Sampling(temperature=1.0, seed=0)], output=[3])
    assert len(set(tokens)) == 4
    assert sample(kernels, flat, [Sampling(temperature=1.0, seed=7)]) == [tokens[1]]


def test_tiny_temperatures_and_tight_cuts_are_greedy(kernels):
    logits = (LOGITS * 5000).half().float()
    greedy = [Sampling(temperature=temperature) for temperature in (0, 1e-4, 1e-30)]
    greedy += [
        Sampling(temperature=100, top_k=1),
        Sampling(temperature=100, top_p=0),
        Sampling(temperature=100, min_p=1),
    ]
    assert sample(kernels, logits, [*greedy, Sampling(temperature=0.8)]) == [logits.argmax()] * 7


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_invalid_row_fails_alone(kernels, temperature):
    logits = torch.full((5, VOCAB), -math.inf)
    logits[:4, 7] = 0
    logits[1, 52], logits[2, 0] = math.nan, math.inf
    assert sample(kernels, logits, [Sampling(temperature=temperature)] * 5) == [
        7,
        INVALID_TOKEN,
        INVALID_TOKEN,
        7,
        INVALID_TOKEN,
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0),
        ({"logit_bias": ((4, 1.5),)}, 4),
        ({"presence_penalty": 0.05}, 0),
        ({"presence_penalty": 0.15}, 0),
        ({"presence_penalty": 0.35}, 2),
        ({"frequency_penalty": 0.04}, 0),
        ({"frequency_penalty": 0.06}, 1),
        ({"frequency_penalty": 0.3}, 2),
        ({"repetition_penalty": 1.3}, 3),
    ],
)
@pytest.mark.parametrize("offset", [0, -10])
def test_penalties_count_the_right_tokens(kernels, options, expected, offset):
    logits = torch.tensor([5.0, 4.9, 4.7, 4.5, 4.0]) + offset
    assert sample(kernels, logits, [Sampling(**options), Sampling()], prompt=[2, 2], output=[0, 1, 0, 0]) == [
        expected,
        0,
    ]


def test_logprobs(kernels):
    logits = torch.stack([LOGITS, -LOGITS * 30])
    first, second = Sampler(kernels, torch.zeros(1, 1)).score(logits, torch.tensor([5, 52]).int(), [3, 0])
    expected = logits.log_softmax(1)
    assert (first.logprob, second.logprob) == pytest.approx((expected[0, 5].item(), expected[1, 52].item()), rel=1e-6)
    assert [token for token, _ in first.top] == expected[0].topk(3).indices.tolist()
    assert [value for _, value in first.top] == pytest.approx(expected[0].topk(3).values.tolist(), rel=1e-6)
    assert second.top == ()
