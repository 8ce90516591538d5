"""Replays a ghz config as ghz's source says that it would, and prints a report of the same shape.

ghz ignores keys that it does not know. This refuses them.
"""

import asyncio
import collections
import json
import random
import re
import string
import sys
import time
from pathlib import Path

import grpc
from google.protobuf import json_format, message_factory

from trunkline_protos.v1 import inference_pb2

KEYS = {
    *("name", "host", "proto", "call", "data-file", "format", "insecure", "metadata", "async", "concurrency"),
    *("connections", "duration", "duration-stop", "timeout", "rps", "load-schedule", "load-start", "load-step"),
    *("load-end", "load-step-duration"),
}


def seconds(text):
    return float(re.fullmatch(r"([0-9.]+)s", text)[1])


def fill(item):
    def letters(match):
        return "".join(random.choices(string.ascii_letters, k=int(match[1])))

    text = re.sub(r"\{\{randomString (\d+)\}\}", letters, json.dumps(item))
    assert "{{" not in text, text
    return text


def start_times(config):
    now = 0.0
    while now < seconds(config["duration"]):
        yield now
        if config.get("load-schedule") == "step":
            steps = now // seconds(config["load-step-duration"])
            now += 1 / min(config["load-start"] + steps * config["load-step"], config["load-end"])
        else:
            now += 1 / config["rps"]


async def replay(config):
    assert set(config) <= KEYS, set(config) - KEYS
    assert (config["format"], config["duration-stop"]) == ("json", "wait")
    assert config["insecure"] is config["async"] is True
    method = inference_pb2.DESCRIPTOR.pool.FindMethodByName(config["call"])
    assert f"rpc {method.name}(" in Path(config["proto"]).read_text()
    text = Path(config["data-file"]).read_text()
    assert text[0] == "["
    data, request_type = json.loads(text), message_factory.GetMessageClass(method.input_type)
    statuses, latencies = collections.Counter(), []

    async def call(number, delay):
        await asyncio.sleep(delay)
        items = data if method.client_streaming else [data[number % len(data)]]
        requests = [json_format.Parse(fill(item), request_type()).SerializeToString() for item in items]
        start = time.monotonic_ns()
        replies = send(iter(requests), timeout=seconds(config["timeout"]), metadata=tuple(config["metadata"].items()))
        try:
            async for _ in replies:
                pass
            latencies.append(time.monotonic_ns() - start)
            statuses["OK"] += 1
        except grpc.aio.AioRpcError as error:
            statuses[error.code().name.title().replace("_", "")] += 1

    async with grpc.aio.insecure_channel(config["host"]) as channel:
        # On the wire, the other kinds of call are streams of one message.
        send = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        await asyncio.gather(*(call(number, delay) for number, delay in enumerate(start_times(config))))
    p95 = [{"percentage": 95, "latency": sorted(latencies)[len(latencies) * 95 // 100]}] if latencies else None
    return {"options": config, "statusCodeDistribution": statuses, "latencyDistribution": p95}


if __name__ == "__main__":
    assert sys.argv[1] == "--config"
    print(json.dumps(asyncio.run(replay(json.loads(Path(sys.argv[2]).read_text())))))
