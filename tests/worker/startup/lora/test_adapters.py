"""Adapters that peft made, served by real workers: as the model, by name, across a sleep and from a cache tier."""

import shutil

import pytest
import torch

from tests.support import CACHE_DIR, vocabularies
from tests.support.adapters import make_adapter, peft_logprobs
from tests.support.checkpoints import edit_config, make_checkpoint, reference_logprobs
from tests.support.cluster import ANY_PORTS, joined, read_metrics, until
from tests.support.engines import load, random_tokens, run, sequence
from tests.worker.models.test_hub import publish  # noqa: F401 (a fixture)
from trunkline_worker.config import EngineConfig, ProcessSlot, ServiceConfig, StartupError, WorkerConfig
from trunkline_worker.oneshot.loading.kinds import find_kind
from trunkline_worker.server import Worker
from trunkline_worker.startup.models import load_models

PROMPT = random_tokens(70)
CONFIG = "adapter_config.json"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [make_adapter(base, folder / f"a{seed}", seed, r=rank) for seed, rank in enumerate((4, 24))]


def assert_close(token_ids, logprobs, reference):
    expected = reference([*PROMPT, *token_ids])[range(len(PROMPT) - 1, len(PROMPT) + len(token_ids) - 1), token_ids]
    torch.testing.assert_close(torch.tensor([each.logprob for each in logprobs]), expected, atol=1e-3, rtol=0)


def check_model(model, reference):
    (outcome,) = run(model.engine, sequence(PROMPT, 4, logprobs=0))
    assert_close(outcome.token_ids, outcome.logprobs, reference)


def test_an_adapters_folder_is_served_as_the_model_whatever_its_rank(base, adapters, tmp_path):
    folder = shutil.copytree(adapters[1], tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("{{ own }}")
    assert find_kind(str(folder)).value == "generate"
    model = load(folder)
    check_model(model, lambda tokens: peft_logprobs(base, folder, tokens))
    assert (model.name, model.tokenizer_files["chat_template.jinja"]) == (str(folder), b"{{ own }}")
    others = [load(each) for each in (base, adapters[0])]
    assert len({each.revision for each in (model, *others)}) == 3
    assert len({each.kv_pool.layout_digest for each in (model, *others)}) == 3
    files = vocabularies.files_of(vocabularies.byte_level(), chat_template="{{ saved }}")
    (folder / "chat_template.jinja").unlink()
    assert load(vocabularies.write_files(folder, files)).tokenizer_files == files


def test_base_weights_beside_an_adapter_give_what_transformers_gives(base, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True)
    edit_config(folder, file=CONFIG, base_model_name_or_path="/gone")
    check_model(load(folder), lambda tokens: reference_logprobs(folder, tokens))


def test_an_adapter_and_its_base_are_fetched_from_the_hub(publish, base, adapters, tmp_path):  # noqa: F811
    folder = shutil.copytree(adapters[0], tmp_path / "adapter")
    edit_config(folder, file=CONFIG, base_model_name_or_path="org/base", revision="old")
    publish("org/base", "old", base)
    publish("org/adapter", "v1", folder)
    publish("org/module", "main", adapters[1])
    flags = {"revision": ["v1"], "enable_lora": True, "max_lora_rank": 24, "lora_modules": ["m=org/module"]}
    engine = EngineConfig("", CACHE_DIR, device="cpu", threads=2, kv_cache_tokens=512, **flags)
    model = load_models(WorkerConfig(models=("org/adapter",), engine=engine)).language
    assert (model.name, list(model.adapter_sources.modules)) == ("org/adapter", ["m"])
    check_model(model, lambda tokens: peft_logprobs(base, adapters[0], tokens))


def test_what_cannot_be_served_stops_the_start_with_its_cause(base, adapters, tmp_path):
    for flags, cause in [
        ({"lora_modules": [f"big={adapters[1]}"]}, "--lora-modules big, on .*--max-lora-rank"),
        ({"lora_modules": [f"a={tmp_path}"]}, "--lora-modules a: adapter_config.json cannot be read"),
        ({"lora_dir": tmp_path / "gone"}, "--lora-dir .* is not a folder"),
    ]:
        with pytest.raises(StartupError, match=cause):
            load(base, enable_lora=True, **flags)
    folder = shutil.copytree(adapters[0], tmp_path / "adapter")
    for name, cause in (("/gone", "the base model of the adapter .*/gone is not a folder"), (None, "--lora-modules")):
        edit_config(folder, file=CONFIG, base_model_name_or_path=name)
        with pytest.raises(StartupError, match=cause):
            find_kind(str(folder))


def test_adapters_in_host_memory_come_out_of_the_kv_cache(base):
    options = {"enable_lora": True, "kv_cache_tokens": None, "max_num_seqs": 4096, "max_lora_rank": 64}
    few, many = (load(base, slot=ProcessSlot(memory_bytes=1 << 30), max_cpu_loras=n, **options) for n in (8, 1008))
    assert many.kv_cache_bytes < few.kv_cache_bytes
    with pytest.raises(StartupError, match="lower --max-cpu-loras"):
        load(base, slot=ProcessSlot(memory_bytes=1 << 30), max_cpu_loras=4096, **options)


async def test_answers_keep_their_bits_across_a_sleep_and_a_tier_until_the_adapter_is_replaced(
    cluster, base, adapters, tmp_path
):
    folder, direct = shutil.copytree(adapters[0], tmp_path / "dir/a"), str(adapters[1])
    flags = {"enable_lora": True, "lora_dir": tmp_path / "dir", "max_lora_rank": 32, "max_loaded_models": 1}
    flags |= {"device": "cpu", "threads": 2, "kv_cache_tokens": 512, "kv_offloading_dir": tmp_path / "kv"}
    other = str(shutil.copytree(direct, tmp_path / "direct"))
    edit_config(tmp_path / "direct", file=CONFIG, base_model_name_or_path=str(shutil.copytree(base, tmp_path / "copy")))
    config = WorkerConfig(models=(str(base), other), engine=EngineConfig("", CACHE_DIR, **flags))
    worker = Worker(lambda: load_models(config), ServiceConfig())
    await cluster.stack.enter_async_context(worker.running(ANY_PORTS))
    await worker.wait_loaded()
    router = await cluster.add_router(max_queue_seconds=1e6)
    router.add_worker(worker.endpoint.grpc_address)
    await until(cluster.connections)

    async def ask(model, adapter):
        response = await router.client.generate(
            PROMPT, model=model, max_tokens=4, temperature=0, logprobs=0, ignore_eos=True
        )
        tokens, logprobs = joined([response]), joined([response], "logprobs")
        assert_close(tokens, logprobs, lambda tokens: peft_logprobs(base, adapter, tokens))
        return logprobs, response.usage.cached_tokens

    before, _ = await ask("a", folder)
    await ask(other, direct)
    asleep = await read_metrics(worker.endpoint.http_address)
    assert (asleep["trunkline_model_loaded", str(base)], asleep["trunkline_lora_host_adapters"]) == (0, 0)
    assert (await ask("a", folder))[0] == before  # From the disk tier, if the worker finds that quicker.
    shutil.copytree(direct, folder, dirs_exist_ok=True)
    await ask(other, direct)
    assert (await ask("a", direct))[1] == 0
