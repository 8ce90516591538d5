"""/v1/load_lora_adapter and /v1/unload_lora_adapter."""

import aiohttp
import pytest

from tests.support.cluster import until
from tests.support.fake_adapters import add_lora_worker, expected_tokens, write_adapter
from trunkline_protos import adapter_directives
from trunkline_protos.v1.adapters_pb2 import AdapterDirective
from trunkline_router.api.auth import parse_keys

pytestmark = pytest.mark.usefixtures("fast_workers")
ADMIN, USER = "admin-key-0123456789", "user-key-0123456789"
ACCOUNTS = parse_keys(f"{ADMIN} admin\n{USER} user")
CONFIG = {"accounts": ACCOUNTS, "allow_runtime_lora_updating": True, "lora_admin": ["admin"]}


async def post(router, path, key=ADMIN, **body):
    url, headers = f"http://{router.endpoint.http_address}/v1/{path}", {"authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession() as session, session.post(url, json=body, headers=headers) as response:
        return response.status, await (response.json() if "json" in response.content_type else response.text())


async def load(router, name, path, **options):
    status, reply = await post(router, "load_lora_adapter", lora_name=name, lora_path=str(path), **options)
    return status, reply if status == 200 else reply["error"]["message"]


async def content_of(router, name):
    """Return what the adapter's answer shows it to hold, or else the HTTP status."""
    status, reply = await post(router, "completions", model=name, prompt=[5], max_tokens=4, return_token_ids=True)
    tokens = status == 200 and reply["choices"][0]["token_ids"]
    return next((each for each in ("one", "two") if tokens == expected_tokens([5], each, 4)), status)


@pytest.fixture
def folder(tmp_path):
    for content in ("one", "two", "bad"):
        write_adapter(tmp_path / "dir" / content, content)
    return tmp_path / "dir"


async def test_every_router_obeys_a_load_a_replacement_and_an_unload_at_once(cluster, folder):
    for _ in range(2):
        await add_lora_worker(cluster, folder)
    first, second = [await cluster.add_router(**CONFIG) for _ in range(2)]
    assert await content_of(second, "sql") == 404
    assert await load(first, "sql", folder / "one") == (200, "Success: LoRA adapter 'sql' added successfully.")
    assert await content_of(second, "sql") == "one"
    assert "has already been loaded" in (await load(second, "sql", "two"))[1]
    assert (await load(first, "sql", "two/", load_inplace=True))[0] == 200
    assert await content_of(second, "sql") == "two"
    assert "sql" in dict(await second.dispatcher.adapters.list_adapters())
    for name in ("sql", "one"):
        assert (await post(second, "unload_lora_adapter", lora_name=name))[0] == 200
        assert await content_of(first, name) == 404
        assert (await post(first, "unload_lora_adapter", lora_name=name))[0] == 404
    assert list(dict(await first.dispatcher.adapters.list_adapters())) == ["bad", "two"]


async def test_a_load_outlives_every_worker_and_then_every_router(cluster, folder):
    old_worker, old_router = await add_lora_worker(cluster, folder), await cluster.add_router(**CONFIG)
    await load(old_router, "sql", "one")
    await cluster.stop_worker(old_worker)
    await until(lambda: not cluster.connections())
    assert await content_of(old_router, "sql") == 503
    old_router.add_worker((await add_lora_worker(cluster, folder)).endpoint.grpc_address)
    await until(cluster.connections)
    await old_router.stack.aclose()
    assert await content_of(await cluster.add_router(), "sql") == "one"


async def test_a_load_that_is_refused_changes_nothing(cluster, folder, tmp_path):
    outside = write_adapter(tmp_path / "dir-2", "two")
    (folder / "link").symlink_to(outside)
    await add_lora_worker(cluster, folder, modules={"module": outside})
    router = await cluster.add_router(**CONFIG)
    await load(router, "sql", "one")
    for path in (outside, "../dir-2", f"{folder}/../dir-2", "link", "missing", folder, "/"):
        status, message = await load(router, "sql", path, load_inplace=True)
        assert (status, "no such folder inside --lora-dir" in message) == (404, True), path
    refusals = {
        ("sql", "bad"): "use_dora is not supported (on 1 of 1 workers)",
        ("fake", "two"): "the name of a served model",
        ("a\nb", "two"): "printable text",
        ("sql", "x" * 1025): "1 to 1024 bytes",
    }
    for (name, path), cause in refusals.items():
        status, message = await load(router, name, path, load_inplace=True)
        assert (status, cause in message) == (400, True), message
    assert "has already been loaded" in (await load(router, "module", "one"))[1]
    assert await content_of(router, "sql") == "one"


async def test_a_load_is_refused_if_the_workers_files_differ(cluster, folder, tmp_path):
    write_adapter(tmp_path / "other/one", "two")
    for each in (folder, tmp_path / "other"):
        await add_lora_worker(cluster, each)
    router = await cluster.add_router(**CONFIG)
    assert "different files" in (await load(router, "sql", "one"))[1]
    assert "on 1 of 2 workers" in (await load(router, "sql", "two"))[1]


async def test_it_needs_the_flag_and_an_admins_key(cluster, folder):
    await add_lora_worker(cluster, folder)
    router, without_flag = await cluster.add_router(**CONFIG), await cluster.add_router(accounts=ACCOUNTS)
    for path in ("load_lora_adapter", "unload_lora_adapter"):
        for asked, key, status in (router, "wrong", 401), (router, USER, 403), (without_flag, ADMIN, 403):
            assert (await post(asked, path, key, lora_name="one", lora_path="two"))[0] == status
    assert await content_of(router, "one") == "one"


def test_every_process_forgets_the_same_old_unloads(monkeypatch):
    monkeypatch.setattr(adapter_directives, "MAX_UNLOADS", 2)
    directives = [{str(stamp): AdapterDirective(stamp=stamp, path="" if stamp else "kept")} for stamp in range(5)]
    for order in (directives, directives[::-1]):
        known = {}
        for each in order:
            known = adapter_directives.merged(known, each)
        assert sorted(known) == ["0", "3", "4"]
