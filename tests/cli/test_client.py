"""What the Python client refuses before it sends anything."""

import pytest

from trunkline import AsyncClient, Client, TrunklineError


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_an_http_url_is_told_to_use_the_grpc_address(kind):
    with pytest.raises(TrunklineError, match="give the gRPC host:port"):
        kind("http://127.0.0.1:8000/v1")


def test_openais_content_parts_are_told_where_parts_go():
    with Client("127.0.0.1:1") as client, pytest.raises(TrunklineError, match="put text and images in its parts"):
        client.generate([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
