"""/version and the OpenAPI document."""

import json
import re
import tomllib

import jsonschema

from tests.router.api.test_agent_bodies import MESSAGES, RESPONSES
from tests.router.api.test_bad_bodies import BODIES
from tests.support import ROOT
from tests.support.cluster import http_get
from trunkline_router.api.auth import parse_keys


async def get_json(cluster, path):
    return json.loads((await http_get(cluster.router.endpoint.http_address, path))[1])


async def test_the_version_needs_no_key_and_no_worker(cluster):
    await cluster.add_router(accounts=parse_keys("alice-key-0123456789"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert await get_json(cluster, "/version") == {"version": project["version"]}


async def test_the_document_describes_every_route_and_its_key_and_errors(cluster):
    await cluster.add_router(accounts=parse_keys("alice-key-0123456789"))
    document, address = await get_json(cluster, "/openapi.json"), cluster.router.endpoint.http_address
    listed = set(re.findall(r"(?m)^/\S+", (await http_get(address, "/"))[1]))
    refused = {"/v1/conversations", "/v1/conversations/{path}", "/v1/responses/{path}"}
    refused |= {"/v2/models/{name}/generate", "/v2/models/{name}/generate_stream"}
    assert listed ^ set(document["paths"]) == {"/", *refused}
    for path, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        assert operation["summary"], path
        url = re.sub(r"{\w+}", "1", path)
        status, reply = await (cluster.post(url, {}) if method == "post" else http_get(address, url))
        assert (status == 401) == ("security" in operation), path
        if status == 401:
            error = reply if method == "post" else json.loads(reply)
            assert validator(document, operation["responses"]["default"]).is_valid(error), path


async def test_the_documents_schemas_take_bodies_that_are_served(cluster):
    await cluster.add_router()
    document = await get_json(cluster, "/openapi.json")
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    for path, body in [*BODIES, ("/v1/responses", RESPONSES), ("/v1/messages", MESSAGES)]:
        schema = validator(document, document["paths"][path]["post"]["requestBody"])
        schema.validate(body)
        assert not schema.is_valid(body | {"model": 1})


def validator(document, body):
    schema = body["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})
