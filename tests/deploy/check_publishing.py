"""The chart's Ingresses and Gateway API routes."""

import asyncio
import re

import pytest

from tests.deploy.tools import helm_template, http, render
from tests.support.cluster import http_get
from trunkline_protos.transport.limits import Timeouts

NGINX = "nginx.ingress.kubernetes.io/"
TRAEFIK_SCHEME = "traefik.ingress.kubernetes.io/service.serversscheme"
PRIVATE = {"/health", "/live", "/metrics", "/metrics/workers"}
TLS = {"security": {"tlsSecret": "front"}}
VALIDATION = {"hostname": "llm.internal", "caCertificateRefs": [{"group": "", "kind": "ConfigMap", "name": "ca"}]}


def ingress(*paths, **settings):
    return {"enabled": True, "hosts": [{"host": "llm.test", "paths": list(paths)}], **settings}


def route(*hostnames, **settings):
    return {"enabled": True, "parentRefs": [{"name": "edge"}], "hostnames": list(hostnames), **settings}


def paths_of(objects, name):
    (rule,) = objects["Ingress", name]["spec"]["rules"]
    return rule["http"]["paths"]


def target_port(objects, service, **wanted):
    """The router's port that a Service's port leads to."""
    spec = objects["Service", service]["spec"]
    assert spec["selector"] == objects["Deployment", "trunkline-router"]["spec"]["selector"]["matchLabels"]
    (port,) = (each for each in spec["ports"] if wanted.items() <= each.items())
    return port["targetPort"]


async def test_the_default_paths_publish_every_api_of_a_router_and_no_metrics_or_probes(cluster):
    objects = render({"ingress": ingress(), "httpRoute": route()})
    prefixes = [each["path"] for each in paths_of(objects, "trunkline")]
    (rule,) = objects["HTTPRoute", "trunkline"]["spec"]["rules"]
    assert rule["matches"] == [{"path": {"type": "PathPrefix", "value": each}} for each in prefixes]
    assert all(re.fullmatch("[/a-z0-9_-]+", each) for each in prefixes)  # ingress-nginx may refuse any other character.

    await cluster.start()
    _, index = await http_get(cluster.router.endpoint.http_address, "/")
    served = set(re.findall(r'(?<=["\s])/[^"\s,]+', index))
    assert served > PRIVATE
    unpublished = {path for path in served if not any(f"{path}/".startswith(f"{each}/") for each in prefixes)}
    assert unpublished - {"/openapi.json"} == PRIVATE, "add a new API's prefix to trunkline.apiPaths in the chart"


async def test_a_path_under_a_published_prefix_does_not_lead_to_the_metrics(cluster):
    """Some proxies match a path and forward it without resolving its dots."""
    await cluster.start()
    paths = "/metrics", "/v1/../metrics", "/v1/%2e%2e/metrics", "/v1/..%2fmetrics"
    replies = [await asyncio.to_thread(http, f"http://{cluster.router.endpoint.http_address}{path}") for path in paths]
    assert [status for status, _ in replies] == [200, 404, 404, 404]


@pytest.mark.parametrize(
    ("security", "protocols", "schemes"),
    [({}, ["HTTP", "GRPC"], [None, "h2c"]), (TLS, ["HTTPS", "GRPCS"], ["https", "https"])],
)
def test_each_ingress_reaches_its_port_with_the_right_protocol(security, protocols, schemes):
    objects = render({"ingress": ingress(), "grpcIngress": ingress(), **security})
    names = "trunkline", "trunkline-grpc"
    for name, port, protocol, scheme in zip(names, ("http", "grpc"), protocols, schemes, strict=True):
        annotations = objects["Ingress", name]["metadata"]["annotations"]
        assert annotations[NGINX + "backend-protocol"] == protocol
        assert 600 < int(annotations[NGINX + "proxy-read-timeout"]) < Timeouts().idle
        for service in (each["backend"]["service"] for each in paths_of(objects, name)):
            assert target_port(objects, service["name"], **service["port"]) == port
            assert objects["Service", service["name"]]["metadata"].get("annotations", {}).get(TRAEFIK_SCHEME) == scheme


def test_the_users_settings_replace_the_defaults_of_an_ingress():
    tls = [{"hosts": ["llm.test"], "secretName": "public"}]
    own = ingress({"path": "/"}, exposeMetrics=True, className="edge", tls=tls, labels={"team": "search"})
    own["annotations"] = {NGINX + "proxy-read-timeout": "90"}
    grpc = ingress(serviceAnnotations={"a": "b"})
    objects = render({"ingress": own, "grpcIngress": grpc, "service": {"type": "LoadBalancer"}})
    metadata, spec = (objects["Ingress", "trunkline"][key] for key in ("metadata", "spec"))
    assert (spec["ingressClassName"], spec["tls"], spec["rules"][0]["host"]) == ("edge", tls, "llm.test")
    assert [(each["path"], each["pathType"]) for each in paths_of(objects, "trunkline")] == [("/", "Prefix")]
    assert [metadata["annotations"][NGINX + key] for key in ("proxy-read-timeout", "proxy-buffering")] == ["90", "off"]
    assert metadata["labels"]["team"] == "search"
    service = objects["Service", "trunkline-grpc"]
    assert (service["metadata"]["annotations"]["a"], service["spec"]["type"]) == ("b", "NodePort")


def test_each_route_reaches_its_port_and_only_the_user_limits_a_requests_time():
    exact = [{"path": {"type": "Exact", "value": "/health"}}]
    rules = [{}, {"matches": exact, "timeouts": {"request": "5s"}}, {"timeouts": {}}]
    ports = {"routerHttp": 8080, "routerGrpc": 9090}
    objects = render({"httpRoute": route("llm.test", rules=rules), "grpcRoute": route("grpc.test"), "ports": ports})
    rest, grpc = objects["HTTPRoute", "trunkline"]["spec"], objects["GRPCRoute", "trunkline-grpc"]["spec"]
    assert [rule.get("timeouts") for rule in rest["rules"]] == [{"request": "0s"}, {"request": "5s"}, None]
    assert rest["rules"][1]["matches"] == exact
    for spec, port, hostname in (rest, "http", "llm.test"), (grpc, "grpc", "grpc.test"):
        assert (spec["parentRefs"], spec["hostnames"]) == ([{"name": "edge"}], [hostname])
        backends = [backend for rule in spec["rules"] for backend in rule["backendRefs"]]
        assert {target_port(objects, each["name"], port=each["port"]) for each in backends} == {port}
    assert ("BackendTLSPolicy", "trunkline") not in objects


def test_a_gateway_is_told_to_verify_routers_that_use_tls():
    routes = {"httpRoute": route(), "grpcRoute": route(parentRefs=[{"name": "edge", "sectionName": "grpc"}])}
    routes["httpRoute"]["parentRefs"] = [{"name": "edge", "sectionName": "https"}]
    objects = render(routes | TLS | {"backendTLSPolicy": {"validation": VALIDATION}})
    target = {"group": "", "kind": "Service", "name": "trunkline"}
    assert objects["BackendTLSPolicy", "trunkline"]["spec"] == {"targetRefs": [target], "validation": VALIDATION}
    assert ("BackendTLSPolicy", "trunkline") not in render(routes | TLS | {"backendTLSPolicy": {"enabled": False}})


STRIP_PREFIX = {"type": "URLRewrite", "urlRewrite": {"path": {"type": "ReplacePrefixMatch", "replacePrefixMatch": "/"}}}
TO_METRICS = {"type": "URLRewrite", "urlRewrite": {"path": {"type": "ReplaceFullPath", "replaceFullPath": "/metrics"}}}
UNDER_LLM = [{"path": {"value": "/llm"}}]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"ingress": {"enabled": True}}, "needs ingress.hosts"),
        ({"ingress": ingress(ingressClassName="a")}, "'ingressClassName' not allowed"),
        ({"grpcIngress": ingress(hosts=[{"host": "https://llm.test"}])}, "/grpcIngress/hosts/0/host"),
        ({"ingress": ingress({"path": "/"})}, "set ingress.exposeMetrics"),
        ({"ingress": ingress({"path": "/*", "pathType": "ImplementationSpecific"})}, "set ingress.exposeMetrics"),
        ({"ingress": ingress({"path": "/metrics/"})}, "set ingress.exposeMetrics"),
        ({"ingress": ingress({"path": "/metrics", "pathType": "Exact"})}, "set ingress.exposeMetrics"),
        ({"ingress": ingress({"path": "/(v1|metrics)", "pathType": "ImplementationSpecific"})}, "exposeMetrics"),
        ({"httpRoute": route(rules=[{"matches": [{"path": {"value": "/metrics"}}]}])}, "set httpRoute.exposeMetrics"),
        ({"httpRoute": route(rules=[{"matches": UNDER_LLM, "filters": [TO_METRICS]}])}, "httpRoute.exposeMetrics"),
        ({"grpcRoute": {"enabled": True}}, "needs grpcRoute.parentRefs"),
        ({"httpRoute": route(rules=[{"matches": [{"method": "GET"}]}])}, "set httpRoute.exposeMetrics"),
        ({"httpRoute": route(rules=[{"matches": UNDER_LLM, "filters": [STRIP_PREFIX]}])}, "httpRoute.exposeMetrics"),
        ({"httpRoute": route(rules=[{"backendRefs": []}])}, "'backendRefs' not allowed"),
        ({"httpRoute": route(rules=[{"timeouts": {"request": "60"}}])}, "/timeouts/request"),
        ({"grpcRoute": route(rules=[{"timeouts": {"request": "60s"}}])}, "'timeouts' not allowed"),
        ({"httpRoute": route("llm.test"), "grpcRoute": route("llm.test")}, "overlap on the gateway edge"),
        ({"httpRoute": route("*.test"), "grpcRoute": route("grpc.test")}, "overlap on the gateway edge"),
        ({"httpRoute": route("llm.test"), "grpcRoute": route()}, "overlap on the gateway edge"),
        ({"grpcRoute": route(), **TLS}, "give backendTLSPolicy.validation a hostname"),
        ({"httpRoute": route(), "backendTLSPolicy": {"validation": VALIDATION}}, "needs security.tlsSecret"),
        ({"ingress": ingress(), "backendTLSPolicy": {"validation": VALIDATION}, **TLS}, "not apply to an Ingress"),
    ],
)
def test_values_that_would_not_work_or_would_publish_metrics_are_refused(values, message):
    assert message in helm_template(values, fails=True)
