"""What the chart renders, and what it refuses."""

import json
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import CHART, PRODUCTION, helm_template, pod_of, render, run
from trunkline.commands.tune.outputs import to_helm_values
from trunkline.commands.worker import worker_config
from trunkline.main import parse_arguments
from trunkline.options.from_config import config_from_args
from trunkline.processes.config import MultiNodeConfig
from trunkline.processes.ranks import Node, find_node


def container_of(objects, name):
    return pod_of(objects, name)["containers"][0]


def parsed(objects, name):
    return parse_arguments(container_of(objects, name)["args"])


def test_the_chart_lints_and_has_the_packages_version():
    run("helm", "lint", "--strict", CHART)
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert metadata.version("trunkline") == version


def test_every_option_in_the_schema_reaches_its_flag():
    schema = json.loads((CHART / "values.schema.json").read_text())
    router = {"routingPolicy": "least-load", "schedulingPolicy": "fcfs", "maxQueuedTokens": 30_000_000}
    router |= {"maxQueueSeconds": 0.25, "maxConnectionAgeSeconds": 60}
    router |= {"maxConnections": 1000, "maxInflightMib": 256, "maxMessageMib": 64}
    router |= {"allowRuntimeLoraUpdating": True, "loraAdmin": ["ops", "ci"]}
    router |= {"allowedMediaDomains": ["images.example", "store.example:9000"]}
    worker = {"dtype": "float16", "kvCacheDtype": "bfloat16", "kernels": "numba", "gpuMemoryUtilization": 0.85}
    worker |= {"kvCacheTokens": 2_000_000, "maxModelLen": 99, "maxNumSeqs": 7, "maxNumBatchedTokens": 64, "threads": 3}
    worker |= {"maxBatchSize": 8, "maxQueueDelayMicroseconds": 100, "instanceCount": 2}
    worker |= {"quantization": "int4", "speculative": "ngram", "itlP95": "80ms"}
    worker |= {"tensorParallelSize": 2, "pipelineParallelSize": 3}
    worker |= {"modelControlMode": "explicit", "loadModel": ["*", "a: b"], "repositoryPollSecs": 0.5}
    worker |= {"exitOnError": False, "allowPythonBackend": True, "pythonBackendTimeoutSeconds": 9}
    worker |= {"enableLora": True, "loraModules": ["a=/models/a"], "loraDir": "/models/adapters", "maxLoras": 4}
    worker |= {"maxLoraRank": 64, "maxCpuLoras": 9, "kvOffloadingSize": 0.5, "kvOffloadingDiskSize": 100}
    worker |= {"languageModelOnly": True, "limitMmPerPrompt": {"image": 4, "video": 0}, "mmProcessorCacheGb": 0.5}
    worker |= {"mmProcessorKwargs": {"size": {"longest_edge": 16_777_216}}}
    on_demand = {"maxLoadedModels": 2}  # It cannot have several ranks.
    assert set(router) == set(schema["properties"]["router"]["properties"]["options"]["properties"])
    assert set(worker | on_demand) == set(schema["definitions"]["worker"]["properties"]["options"]["properties"])

    groups = {"all": {"options": worker, "kvOffloadingVolume": {"emptyDir": {}}}, "demand": {"options": on_demand}}
    objects = render({"router": {"options": router}, "workerGroups": groups, "security": {"apiKeysSecret": "keys"}})
    converted = {"itlP95": 0.08, "loraModules": [("a", "/models/a", "")], "loraDir": Path("/models/adapters")}
    for name, options in (("router", router), ("worker-all", worker | converted), ("worker-demand", on_demand)):
        args = {key.replace("_", ""): value for key, value in vars(parsed(objects, name)).items()}
        assert {key: args[key.lower()] for key in options} == options


@pytest.mark.parametrize("values", [{}, {"monitoring": {"vllmMetrics": True}}])
def test_one_value_gives_routers_and_workers_vllms_metric_names(values):
    objects = render(values)
    assert [parsed(objects, name).vllm_metrics for name in ("router", "worker-default")] == [bool(values)] * 2


def test_a_worker_of_several_ranks_gets_its_cards_its_shared_memory_and_its_peers():
    sizes = {"tensorParallelSize": 4, "pipelineParallelSize": 2}
    objects = render({"workerGroups": {"pod": {"options": sizes}, "wide": {"options": sizes, "nodes": 2}}})
    assert container_of(objects, "worker-pod")["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert {"name": "shm", "mountPath": "/dev/shm"} in container_of(objects, "worker-pod")["volumeMounts"]
    spec = objects["StatefulSet", "trunkline-worker-wide"]["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    assert (spec["replicas"], container["resources"]["limits"]) == (2, {"nvidia.com/gpu": 4})
    args = parse_arguments([each.replace("$(NODE_RANK)", "1") for each in container["args"]])
    address = f"tcp://trunkline-worker-wide-0.{spec['serviceName']}:29500"
    assert find_node(config_from_args(MultiNodeConfig, args), 8) == Node(num_ranks=4, first_rank=4, address=address)
    assert objects["Service", spec["serviceName"]]["spec"]["publishNotReadyAddresses"]
    assert ("NetworkPolicy", "trunkline-worker-wide") in objects


def test_tuned_values_give_the_flags_that_were_tuned():
    setting = {"workers": 2, "itl-p95": "90ms", "max-num-seqs": 6, "dtype": "half"}
    objects = render(yaml.safe_load(to_helm_values("a/b", setting, False, frozenset({"itl-p95", "max-num-seqs"}))))
    args = parsed(objects, "worker-default")
    assert (args.models, args.itl_p95, args.max_num_seqs, args.dtype, args.device) == (
        ["a/b"],
        0.09,
        6,
        "float16",
        "cpu",
    )
    assert objects["Deployment", "trunkline-worker-default"]["spec"]["replicas"] == 2


def test_the_autoscaler_of_tuned_values_watches_the_served_name():
    values = yaml.safe_load(to_helm_values("a/b", {"served-model-name": "chat"}, False, frozenset()))
    values["worker"]["autoscaling"] = {"enabled": True}
    objects = render(values | {"monitoring": {"prometheusUrl": "http://prometheus:9090"}})
    queued, _ = objects["ScaledObject", "trunkline-worker-default"]["spec"]["triggers"]
    assert 'model_name="chat"' in queued["metadata"]["query"]


def test_the_production_example_gives_each_group_its_own_settings():
    objects = render(PRODUCTION)
    nightly, router = parsed(objects, "worker-chat-nightly"), parsed(objects, "router")
    assert (*nightly.models, *nightly.served_model_name, nightly.pool) == ("Qwen/Qwen3-8B", "chat", "batch")
    assert parsed(objects, "worker-small").max_model_len is None
    assert dict(router.tenant_tokens_per_minute) == {"*": 1e6, "search": 6e6}
    assert container_of(objects, "worker-chat")["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert container_of(objects, "worker-small")["resources"] == {"limits": {"cpu": "2", "memory": "4Gi"}}
    assert container_of(objects, "worker-small")["image"].endswith("/inference/trunkline-worker-cpu:0.1.0")
    assert "tolerations" in pod_of(objects, "worker-chat")
    assert "tolerations" not in pod_of(objects, "worker-small")

    scaled = objects["ScaledObject", "trunkline-worker-chat-nightly"]["spec"]
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (0, 4)
    assert [trigger["type"] for trigger in scaled["triggers"]] == ["prometheus", "prometheus", "cron"]
    assert "replicas" not in objects["Deployment", scaled["scaleTargetRef"]["name"]]["spec"]  # Or upgrades reset it.

    dashboard = objects["ConfigMap", "trunkline-dashboard"]["data"]["trunkline.json"]
    assert dashboard == (CHART / "files/dashboard.json").read_text()
    assert objects["PrometheusRule", "trunkline"]["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())


def test_a_group_can_override_with_zero_false_a_mig_slice_and_its_own_variables():
    mig = {"limits": {"nvidia.com/mig-3g.40gb": 1}}
    home = {"name": "HF_HOME", "value": "/cache/hub"}
    off = {"replicas": 0, "disruptionBudget": {"enabled": False}, "resources": mig, "env": [home]}
    objects = render({"workerGroups": {"off": off, "on": {}}})
    assert [objects["Deployment", f"trunkline-worker-{name}"]["spec"]["replicas"] for name in ("off", "on")] == [0, 1]
    assert {name for kind, name in objects if kind == "PodDisruptionBudget"} == {
        "trunkline-router",
        "trunkline-worker-on",
    }
    container = container_of(objects, "worker-off")
    assert container["resources"]["limits"] == mig["limits"]
    assert [each for each in container["env"] if each["name"] == "HF_HOME"] == [home]


def test_the_longest_names_fit_and_stay_apart():
    first, second = (render({"workerGroups": {"g" * 20: {}}}, "r" * 52 + end) for end in "ab")
    assert max(len(name) for _, name in first) == 63
    assert not first.keys() & second.keys()


def test_letting_prometheus_in_opens_no_model_port_to_others():
    clients, scrapers = ([{"podSelector": {"matchLabels": {"app": name}}}] for name in ("client", "prometheus"))
    objects = render({"networkPolicy": {"clientsFrom": clients, "metricsFrom": scrapers}})

    def sources(role, port):
        rules = objects["NetworkPolicy", f"trunkline-{role}"]["spec"]["ingress"]
        return [rule.get("from") for rule in rules if {"port": port} in rule["ports"]]

    routers = [{"podSelector": objects["Deployment", "trunkline-router"]["spec"]["selector"]}]
    assert (sources("router", "grpc"), sources("router", "http")) == ([clients], [clients, scrapers])
    assert (sources("workers", "grpc"), sources("workers", "http")) == ([routers], [scrapers])


def scaling(**settings):
    return {"monitoring": {"prometheusUrl": "http://p"}, "worker": {"autoscaling": {"enabled": True, **settings}}}


WINDOW = {"start": "0 8 * * *", "end": "0 20 * * *", "timezone": "UTC", "replicas": 1}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"workers": {}}, "'workers' not allowed"),
        ({"router": {"replicaCount": 3}}, "'replicaCount' not allowed"),
        ({"workerGroups": {"a": {"options": {"maxModelLength": 9}}}}, "'maxModelLength' not allowed"),
        ({"workerGroups": {"Not_a_name": {}}}, "Not_a_name"),
        ({"ports": {"routerGrpc": 99999}}, "/ports/routerGrpc"),
        ({"ports": {"routerGrpc": 8000}}, "must differ"),
        ({"security": {"mutualTls": {"routerCertSecret": "a", "workerCertSecret": "b"}}}, "set enabled"),
        ({"security": {"tlsSecret": "a"}, "monitoring": {"serviceMonitor": {"enabled": True}}}, "need each other"),
        ({"networkPolicy": {"enabled": False, "clientsFrom": [{"podSelector": {}}]}}, "need networkPolicy.enabled"),
        ({"worker": {"autoscaling": {"enabled": True}}}, "needs monitoring.prometheusUrl"),
        (scaling(minReplicas=0), "needs a schedule"),
        ({"worker": {"rollout": {"maxUnavailable": 0}}}, "both 0"),
        ({"worker": {"model": ""}}, "set model or modelRepository"),
        ({"worker": {"servedModelName": "a"}, "workerGroups": {"a": {}, "b": {"model": "b"}}}, "another model as a"),
        ({"router": {"autoscaling": {"enabled": True, "minReplicas": 99}}}, "router.autoscaling.minReplicas"),
        (scaling(minReplicas=0) | {"workerGroups": {"a": {"pool": "batch"}}}, "needs a schedule"),
        ({"worker": {"options": {"loraDir": "/models/a"}}}, "need enableLora"),
        ({"router": {"options": {"allowRuntimeLoraUpdating": True}}}, "needs security.apiKeysSecret"),
        ({"router": {"options": {"loraAdmin": ["a"]}}}, "needs allowRuntimeLoraUpdating"),
        ({"worker": {"options": {"kvOffloadingDiskSize": 1}}}, "needs kvOffloadingVolume"),
        ({"worker": {"options": {"maxLoadedModels": 1, "tensorParallelSize": 2}}}, "does not work with tensor"),
        (scaling(minReplicas=5), "above maxReplicas"),
        (scaling(schedule=[WINDOW | {"replicas": 5}]), "above maxReplicas"),
        (scaling(schedule=[WINDOW], enabled=False), "needs autoscaling.enabled"),
    ],
)
def test_values_that_would_be_ignored_or_could_not_work_are_refused(values, message):
    assert message in helm_template(values, fails=True)


def test_resources_that_are_left_out_are_filled_in():
    groups = {
        "small": {"device": "cpu", "resources": {"requests": {"cpu": 4}}},
        "amd": {"resources": {"limits": {"amd.com/gpu": 1, "memory": "8Gi"}}},
    }
    objects = render({"workerGroups": groups})
    assert container_of(objects, "worker-small")["resources"]["limits"] == {"cpu": 4, "memory": "4Gi"}
    assert container_of(objects, "worker-amd")["resources"] == {
        "limits": {"amd.com/gpu": 1, "memory": "8Gi"},
        "requests": {"cpu": "4", "memory": "8Gi"},
    }


def test_the_default_memory_has_room_for_the_host_tier():
    options = {"kvOffloadingSize": 20.5}
    objects = render({"worker": {"options": options}, "workerGroups": {"gpu": {}, "cpu": {"device": "cpu"}}})
    assert container_of(objects, "worker-gpu")["resources"]["requests"]["memory"] == "37Gi"
    assert container_of(objects, "worker-cpu")["resources"]["limits"]["memory"] == "25Gi"


def test_a_group_with_models_on_demand_scales_on_all_of_their_queues():
    values = scaling()
    values["worker"] |= {"model": "org/a", "extraModels": ["org/b-1.5"], "options": {"maxLoadedModels": 1}}
    trigger = render(values)["ScaledObject", "trunkline-worker-default"]["spec"]["triggers"][0]
    assert r'model_name=~"org/a|org/b-1\\.5"' in trigger["metadata"]["query"]


def test_one_shot_models_reach_the_command():
    objects = render({"worker": {"model": "", "extraModels": ["a", "b"], "modelRepository": "/models/all"}})
    config = worker_config(parsed(objects, "worker-default"))
    assert (config.models, str(config.repositories[0])) == (("a", "b"), "/models/all")


@pytest.mark.parametrize("others", [[], ["org/embed"]])
def test_the_revision_and_the_served_name_are_those_of_the_first_model(others):
    worker = {"model": "org/chat", "extraModels": others, "revision": "v1", "servedModelName": "chat"}
    config = worker_config(parsed(render({"worker": worker}), "worker-default"))
    engines = [config.engine_for(model) for model in config.models]
    expected = [("v1", ("chat",)), *[(None, None)] * len(others)]
    assert [(each.hub.revision, each.served_model_name) for each in engines] == expected


@pytest.mark.parametrize(("group", "revision"), [({}, "v1"), ({"model": "org/other"}, None)])
def test_a_group_inherits_the_revision_only_for_the_same_model(group, revision):
    values = {"worker": {"model": "org/chat", "revision": "v1"}, "workerGroups": {"a": group}}
    config = worker_config(parsed(render(values), "worker-a"))
    assert config.engine_for(config.models[0]).hub.revision == revision
