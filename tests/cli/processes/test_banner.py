"""What `trunkline serve` prints when it is ready."""

import json
import shlex

import pytest

from trunkline.processes.banner import Banner


def banner(host="127.0.0.1", uses_tls=False, **has_chat_template):
    return Banner(
        models=sorted(has_chat_template),
        has_chat_template=has_chat_template,
        http_address=f"{host}:8000",
        grpc_address=f"{host}:50051",
        uses_tls=uses_tls,
    )


@pytest.mark.parametrize(
    ("host", "uses_tls", "url", "address"),
    [
        ("0.0.0.0", False, "http://127.0.0.1:8000/v1", "127.0.0.1:50051"),
        ("[::]", False, "http://[::1]:8000/v1", "[::1]:50051"),
        ("10.0.0.0", True, "https://10.0.0.0:8000/v1", "10.0.0.0:50051"),
    ],
)
def test_the_short_form_gives_a_usable_base_url_first(host, uses_tls, url, address):
    assert banner(host, uses_tls, a=True).short() == f"Serving a at {url} (OpenAI base URL) and {address} (gRPC)"


def test_the_examples_suit_a_model_without_a_chat_template_and_name_it_among_several():
    curl, chat, grpcurl = map(shlex.split, banner(a=False, b=True).full().split("\n\n")[-3:])
    assert curl[:2] == ["curl", "http://127.0.0.1:8000/v1/completions"]
    assert chat[-4:] == ["chat", "127.0.0.1:50051", "--model", "a"]
    for request in map(json.loads, (curl[-1], grpcurl[3])):
        assert (request["model"], "prompt" in request) == ("a", True)


def test_a_server_whose_models_are_loaded_later_says_so():
    assert banner().short().startswith("Serving no model yet at ")
