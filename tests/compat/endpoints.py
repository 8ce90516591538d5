"""The public surfaces of a running router and worker: HTTP routes, gRPC methods and metrics."""

import contextlib
import re
import time
from http.client import HTTPConnection

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

from tests.compat.builds import probe_program
from trunkline import Client

DECODER, ENCODER = "llama", "encoder"
_FIXED_LABELS = ("pool", "reason")  # Queries name their values.


@contextlib.contextmanager
def worker_of(build, checkpoints, *more_arguments):
    """With a language model, an embedding model, and a GPU's sensors."""
    flags = *more_arguments, "--device", "cpu", "--threads", 1, "--kv-cache-tokens", 4096
    flags += "--kv-cache-dtype", "float32"  # Other types may change their last bits between releases.
    with build.node("worker", DECODER, ENCODER, *flags, program=probe_program("sensors"), cwd=checkpoints) as worker:
        deadline = time.monotonic() + 500
        while not _is_ready(worker):
            assert worker.server.process.poll() is None, worker.server.log
            assert time.monotonic() < deadline, worker.server.log
            time.sleep(0.2)
        http(worker, "GET", "/metrics")  # Energy per token is counted from a scrape before the first token.
        yield worker


@contextlib.contextmanager
def router_of(build, *workers):
    with build.node("router", "--routing-policy", "round-robin", "--worker", *(each.grpc for each in workers)) as node:
        yield node.wait_for_workers(len(workers))


def _is_ready(node):
    with contextlib.suppress(ConnectionError):
        return http(node, "GET", "/health")[0].status == 200


def http(node, method, path):
    with contextlib.closing(HTTPConnection(node.http, timeout=120)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response, response.read().decode()


def http_routes(**nodes):
    """The index page lists the paths, and the refusal of an unused method lists each one's methods."""
    facts = set()
    for role, node in nodes.items():
        for path in ["/", *re.findall(r"(?m)^/\S+", http(node, "GET", "/")[1])]:
            pattern = re.sub(r"{\w+}", "{}", path)
            allowed = http(node, "TRACE", pattern.replace("{}", "1"))[0].headers["Allow"]
            facts |= {f"{role} {pattern}: {method}" for method in allowed.split(",")}
    return facts


def grpc_methods(**nodes):
    """Those that reflection lists and that have a handler."""
    facts = set()
    for role, node in nodes.items():
        with grpc.insecure_channel(node.grpc) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            pool = DescriptorPool(database)
            for service in database.get_services():
                for method in pool.FindServiceByName(service).methods:
                    if _has_handler(channel, path := f"/{service}/{method.name}", method.client_streaming):
                        facts.add(f"{role}: {path}")
    return facts


def _has_handler(channel, path, takes_stream):
    call = channel.stream_stream(path)(iter([] if takes_stream else [b""]), timeout=120)
    try:
        next(call, None)
    except grpc.RpcError:
        return call.code() != grpc.StatusCode.UNIMPLEMENTED
    call.cancel()
    return True


def metrics(router, worker):
    with Client(router.grpc) as client:
        client.generate("a", model=DECODER, max_tokens=4, ignore_eos=True)
        client.embed("a", model=ENCODER)
    facts = set()
    for role, node in {"router": router, "worker": worker}.items():
        for family in text_string_to_metric_families(http(node, "GET", "/metrics")[1]):
            for sample in family.samples:
                subject = f"{role} {family.name}{'_total' * (family.type == 'counter')}"
                facts.add(f"{subject}: {family.type}")
                facts |= {f"{subject}: label {label}" for label in sample.labels}
                facts |= {f"{subject}: {key}={value}" for key, value in sample.labels.items() if key in _FIXED_LABELS}
    return facts
