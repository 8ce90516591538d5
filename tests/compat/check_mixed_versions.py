"""A rolling upgrade: routers and workers of a release and of the tree, as real processes, in every pairing."""

import contextlib
import itertools
import re

import pytest

from tests.compat import surfaces
from tests.compat.builds import TREE, Build
from tests.compat.checkpoints import VARIANTS
from tests.compat.endpoints import DECODER, ENCODER, router_of, worker_of
from tests.support.images import image_file
from trunkline import Client, TrunklineError
from trunkline_loadtest.bench.synthetic.adapters import write_random_adapter
from trunkline_loadtest.bench.throughput import read_shape

PROMPT = "A prompt that is longer than one page of the KV cache."
FIXED_LENGTH = {"model": DECODER, "max_tokens": 24, "ignore_eos": True}
EVERY_SAMPLING_FIELD = {
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.2,
    "logit_bias": {70: 2.0},
    "seed": 7,
    "n": 2,
    "min_tokens": 3,
    "stop_token_ids": [70],
}


def greedy(client):
    reply = client.generate(PROMPT, temperature=0, **FIXED_LENGTH)
    assert len(reply.choices[0].token_ids) == reply.usage.completion_tokens == 24
    return list(reply.choices)


def sampled(client):
    choices = client.generate(PROMPT, **EVERY_SAMPLING_FIELD, **FIXED_LENGTH).choices
    assert choices[0].token_ids != choices[1].token_ids
    return list(choices)


def streamed(client):
    chat = [{"role": "user", "content": PROMPT}]
    deltas = [choice for delta in client.stream(chat, seed=1, **FIXED_LENGTH) for choice in delta.choices]
    tokens = [token for delta in deltas for token in delta.token_ids]
    assert len(tokens) == 24
    return tokens, "".join(delta.text for delta in deltas), deltas[-1].finish_reason


def logprobs(client):
    reply = client.generate(PROMPT, temperature=0, logprobs=3, prompt_logprobs=2, **FIXED_LENGTH)
    assert (len(reply.choices[0].logprobs), len(reply.prompt_logprobs) >= len(PROMPT)) == (24, True)
    return list(reply.choices), list(reply.prompt_logprobs)


def grammar(client):
    (choice,) = client.generate(PROMPT, model=DECODER, seed=3, regex="[a-f]{3}-[0-9]{4}", max_tokens=20).choices
    assert re.fullmatch("[a-f]{3}-[0-9]{4}", choice.text)
    return choice


def embedding(client, text="blue mug"):
    (found,) = client.embed(text, model=ENCODER).embeddings
    assert len(found.values) == 24
    return list(found.values)


def errors(client):
    """The router refuses the first from what the worker told it, and the worker itself refuses the second."""
    with pytest.raises(TrunklineError) as too_long:
        client.generate([3] * 600, model=DECODER)
    with pytest.raises(TrunklineError) as too_long_to_embed:
        client.embed("a" * 100, model=ENCODER)
    found = [(each.value.code.name, each.value.field) for each in (too_long, too_long_to_embed)]
    assert [code for code, _ in found] == ["INVALID_ARGUMENT"] * 2
    return found


@pytest.fixture(scope="module")
def release(recorded):
    return Build.of_commit((recorded / "commit").read_text().strip())


@pytest.fixture(scope="module")
def release_models(release, checkpoints):
    return surfaces.run_models(release, checkpoints)


@pytest.fixture(scope="module")
def old_worker(release, checkpoints):
    with worker_of(release, checkpoints) as worker:
        yield worker


@pytest.fixture(scope="module")
def clients(release, old_worker, tree_worker):
    """By the router's version and its workers' versions."""
    with contextlib.ExitStack() as stack:
        routers = {"old": release, "new": TREE}
        fleets = {"old": [old_worker], "new": [tree_worker], "both": [old_worker, tree_worker]}
        found = {}
        for router, workers in itertools.product(routers, fleets):
            node = stack.enter_context(router_of(routers[router], *fleets[workers]))
            found[router, workers] = stack.enter_context(Client(node.grpc))
        yield found


def test_the_release_runs_its_own_code(release):
    """Otherwise the tree would be compared with itself."""
    assert release.probe("origin").splitlines() == [str(release.root)]


def test_a_missing_commit_is_named():
    with pytest.raises(LookupError, match=f"commit {'0' * 40} is not in this clone"):
        Build.of_commit("0" * 40)


@pytest.mark.parametrize("variant", VARIANTS)
def test_tokens_and_logprobs_are_equal_to_the_bit(release_models, tree_models, variant):
    assert tree_models[variant] == release_models[variant]


@pytest.mark.parametrize("call", [greedy, sampled, streamed, logprobs, grammar, errors])
@pytest.mark.parametrize(("router", "worker"), [("old", "new"), ("new", "old"), ("new", "new")])
def test_each_pairing_answers_as_the_release_does(clients, router, worker, call):
    assert call(clients[router, worker]) == call(clients["old", "old"])


def test_an_old_router_wakes_the_first_model_of_a_worker_that_loads_on_demand(clients, release, checkpoints):
    other = next(name for name in VARIANTS if name != DECODER)
    with (
        worker_of(TREE, checkpoints, other, "--max-loaded-models", 1) as worker,
        router_of(release, worker) as old_router,
        router_of(TREE, worker) as new_router,
        Client(old_router.grpc) as old,
        Client(new_router.grpc) as new,
    ):
        assert {each.name for each in old.list_models()} == {DECODER, ENCODER}
        for client in (old, new):
            assert new.generate(PROMPT, model=other, max_tokens=1).choices
            assert logprobs(client) == logprobs(clients["old", "old"])
        assert embedding(old) == embedding(new)


def test_a_router_changes_no_bit_of_an_embedding(clients):
    for worker in ("old", "new"):
        assert embedding(clients["new", worker]) == embedding(clients["old", worker])


def test_an_embedding_differs_from_the_releases_only_by_rounding(clients):
    """An encoder's default precision may change between releases. One changed letter must still be noticed."""
    expected = pytest.approx(embedding(clients["old", "old"]), abs=1e-3)
    assert embedding(clients["new", "new"]) == expected
    assert embedding(clients["new", "new"], "blue rug") != expected


@pytest.mark.parametrize("router", ["old", "new"])
def test_old_and_new_workers_share_a_router(clients, router):
    client, expected = clients[router, "both"], greedy(clients["old", "old"])
    replies = [client.generate(PROMPT, temperature=0, **FIXED_LENGTH) for _ in range(4)]
    assert [list(reply.choices) for reply in replies] == [expected] * 4
    assert len({reply.routing.worker for reply in replies}) == 2
    assert len({client.embed("blue mug", model=ENCODER).routing.worker for _ in range(4)}) == 2


def test_a_parameter_that_the_release_lacks_goes_only_to_a_worker_that_obeys_it(clients):
    options = {"allowed_token_ids": [70], **FIXED_LENGTH}
    for _ in range(4):
        assert list(clients["new", "both"].generate(PROMPT, **options).choices[0].token_ids) == [70] * 24
    with pytest.raises(TrunklineError, match="supports allowed_token_ids; upgrade the workers"):
        clients["new", "old"].generate(PROMPT, **options)
    with pytest.raises(TrunklineError, match="unknown to this release"):
        clients["old", "new"].generate(PROMPT, **options)


def test_no_pairing_with_the_release_drops_an_image_in_silence(clients):
    def ask(router, worker, **image):
        parts = [{"text": PROMPT}, {"image": {"data": image_file(8, 8), **image}}]
        return clients[router, worker].generate([{"role": "user", "parts": parts}], temperature=0, **FIXED_LENGTH)

    with pytest.raises(TrunklineError, match="unknown to this release"):
        ask("old", "new")
    with pytest.raises(TrunklineError, match="images are not supported by this model"):
        ask("new", "old")
    as_text = clients["old", "old"].generate([{"role": "user", "content": f"{PROMPT}?"}], temperature=0, **FIXED_LENGTH)
    assert ask("new", "old", fallback_text="?").choices == as_text.choices


def test_an_adapter_goes_only_to_a_worker_that_applies_it(release, checkpoints, old_worker, clients, tmp_path):
    write_random_adapter(read_shape(str(checkpoints / DECODER)), tmp_path / "sql", rank=4, seed=0)
    options = FIXED_LENGTH | {"model": "sql"}
    with worker_of(TREE, checkpoints, "--enable-lora", "--lora-dir", tmp_path) as worker:
        with router_of(TREE, old_worker, worker) as router, Client(router.grpc) as client:
            assert {client.generate(PROMPT, **options).routing.worker for _ in range(4)} == {worker.grpc}
        with router_of(release, worker) as router, Client(router.grpc) as client:
            assert logprobs(client) == logprobs(clients["old", "old"])
            with pytest.raises(TrunklineError, match="NOT_FOUND"):
                client.generate(PROMPT, **options)
