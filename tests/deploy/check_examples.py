"""The example clients and grpcurl, against the chart's router, with TLS and a key."""

import json
import sys

import pytest
from google.protobuf import json_format

from tests.deploy.tools import run
from tests.support import ROOT
from tests.support.cluster import joined
from trunkline_protos.v1.inference_pb2 import GenerateResponse

EXAMPLES = {
    "python": (sys.executable, ROOT / "examples/python/stream.py"),
    "node": ("node", ROOT / "examples/node/stream.js"),
}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def answer(release):
    with release.client() as client:
        reply = client.generate(MESSAGES, max_tokens=64, temperature=0)
    assert reply.choices[0].text
    return reply


@pytest.mark.parametrize("language", EXAMPLES)
def test_an_example_streams_the_answer_and_reports_a_refusal(release, answer, language):
    command = *EXAMPLES[language], release.router.address("grpc"), "Hello"
    expected = f"{answer.choices[0].text}\n[{answer.usage.completion_tokens} tokens]\n"
    assert run(*command, env=release.environment).splitlines() == expected.splitlines()
    assert "UNAUTHENTICATED" in run(*command, env=release.environment | {"TRUNKLINE_API_KEY": "wrong-key"}, fails=True)


def test_grpcurl_streams_by_reflection(release, answer):
    request = json.dumps({"messages": MESSAGES, "sampling": {"max_tokens": 64, "temperature": 0}})
    options = "-cacert", release.authority, "-expand-headers", "-H", "authorization: Bearer ${TRUNKLINE_API_KEY}"
    target = release.router.address("grpc"), "trunkline.v1.InferenceService/GenerateStream"
    output = run("grpcurl", *options, "-d", request, *target, env=release.environment)
    messages = json.loads("[" + output.replace("}\n{", "},{") + "]")
    deltas = [json_format.ParseDict(message, GenerateResponse()) for message in messages]
    assert joined(deltas) == answer.choices[0].token_ids
    assert deltas[-1].usage.completion_tokens == answer.usage.completion_tokens
