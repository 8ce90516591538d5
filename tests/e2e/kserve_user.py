"""What a KServe user's program does. It runs in KServe's own environment, and raises at anything wrong."""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def request(is_binary):
    lines = InferInput("LINE", [2, 1], "BYTES")
    lines.set_data_from_numpy(np.array([[b"1 2 3"], [b"4 5 6"]], object), binary_data=is_binary)
    return InferRequest("pipeline", [lines], request_id="7", parameters={"mine": "anything"})


def check(response):
    outputs = {each.name: each.as_numpy().tolist() for each in response.outputs}
    assert response.id == "7"
    assert outputs["SQUARES"] == [[1, 4, 9], [16, 25, 36]], outputs
    assert [each if isinstance(each, str) else each.decode() for (each,) in outputs["SUM"]] == [
        "1+4+9=14",
        "16+25+36=77",
    ]


async def use(grpc_address, http_address):
    async with InferenceGRPCClient(grpc_address) as client:
        assert await client.is_server_live()
        assert await client.is_server_ready()
        assert (await client.is_model_ready("pipeline"), await client.is_model_ready("absent")) == (True, False)
        for is_binary in (True, False):
            check(await client.infer(request(is_binary)))
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        url = f"http://{http_address}"
        assert await client.is_server_live(url)
        assert await client.is_server_ready(url)
        assert await client.is_model_ready(url, "pipeline")
        assert not await client.is_model_ready(url, "sequences")
        for is_binary in (True, False):
            check(await client.infer(url, request(is_binary), "pipeline"))


if __name__ == "__main__":
    asyncio.run(use(*sys.argv[1:]))
