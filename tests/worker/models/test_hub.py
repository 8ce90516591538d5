"""Revisions, --download-dir and offline caches, with the real Hugging Face client and a hub on loopback."""

import hashlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download

from tests.support import oneshots
from tests.support.checkpoints import edit_config, make_checkpoint
from trunkline_worker.config import EngineConfig, StartupError, WorkerConfig
from trunkline_worker.config.model_flags import HubOptions
from trunkline_worker.models.weights.source import ModelSource
from trunkline_worker.startup.models import load_models


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        words = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        owner, name, kind, revision, *file = words
        commit = self.server.refs.get((f"{owner}/{name}", revision), revision)
        files = self.server.commits[commit]
        if kind == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": sha1(data)} for path, data in files.items()
            ]
            body = json.dumps(entries).encode()
        elif kind == "revision":
            siblings = [{"rfilename": path} for path in files]
            body = json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": siblings}).encode()
        else:
            body = files[file[0]]
        self.send_response(200)
        for header, value in {"Content-Length": len(body), "ETag": f'"{sha1(body)}"', "X-Repo-Commit": commit}.items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Returns a function that commits a folder to a branch of the hub."""

    def commit(model, branch, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        server.refs[model, branch] = name = sha1(repr(sorted(files.items())).encode())
        server.commits[name] = files
        return name

    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.refs, server.commits = {}, {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for variable in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(variable, "127.0.0.1")
        yield commit
        server.shutdown()


def load(*models, cache_dir, **flags):
    engine = EngineConfig("", cache_dir, device="cpu", threads=1, **flags)
    return load_models(WorkerConfig(models=models, engine=engine))


def test_a_revision_is_fetched_into_the_download_dir_and_its_commit_is_logged(publish, tmp_path, caplog):
    folder = make_checkpoint(tmp_path / "model")
    commit = publish("org/chat", "v1", folder)
    edit_config(folder, max_position_embeddings=128)
    publish("org/chat", "main", folder)
    flags = {"revision": ["v1"], "download_dir": tmp_path / "models", "served_model_name": ["a", "b"]}
    with caplog.at_level(logging.INFO, "trunkline_worker"):
        model = load("org/chat", cache_dir=tmp_path, kernels="torch", **flags).language
    assert (model.max_model_len, model.name, model.aliases) == (256, "a", ("b",))
    assert f"Revision v1 of org/chat is commit {commit}" in caplog.text
    assert (tmp_path / f"models/models--org--chat/snapshots/{commit}/model.safetensors").exists()
    assert not (tmp_path / "default-cache").exists()


def test_weights_come_from_the_configs_commit_though_the_branch_moves(publish, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    publish("org/chat", "dev", tmp_path)
    source = ModelSource("org/chat", HubOptions("dev"))
    (tmp_path / "model.safetensors").write_text("newer")
    publish("org/chat", "dev", tmp_path)
    assert [path.read_text() for path in source.weight_files()] == ["{}"]


def test_an_offline_cache_needs_only_the_files_that_an_embedder_reads(publish, tmp_path, monkeypatch, kernel_cache):
    folder = oneshots.save_encoder(tmp_path / "model")
    (folder / "openvino").mkdir()
    (folder / "openvino/config.json").write_text("{}")
    publish("org/embed", "v1", folder)
    snapshot_download("org/embed", revision="v1", ignore_patterns="openvino/*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    flags = {"revision": ["v1"], "served_model_name": ["a", "b"]}
    (model,) = load("org/embed", cache_dir=kernel_cache.parent, **flags).one_shots
    assert (model.task, model.config.name, model.aliases) == ("embed", "a", ("b",))


@pytest.mark.parametrize(
    ("absent", "config", "is_needed"),
    [
        ("special_tokens_map.json", {"added_tokens_decoder": {}}, False),
        ("special_tokens_map.json", {}, True),
        ("chat_template.json", {"chat_template": "{{ 1 }}"}, False),
        ("chat_template.json", {}, True),
        ("generation_config.json", {}, True),
    ],
)
def test_an_offline_cache_may_lack_a_file_only_if_it_changes_nothing(
    publish, tmp_path, monkeypatch, absent, config, is_needed
):
    for name in ("config.json", "tokenizer.json", absent):
        (tmp_path / name).write_text("{}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    publish("org/chat", "main", tmp_path)
    snapshot_download("org/chat", ignore_patterns=absent)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if is_needed:
        with pytest.raises(StartupError, match=absent):
            ModelSource("org/chat").tokenizer_files()
    else:
        assert sorted(ModelSource("org/chat").tokenizer_files()) == ["tokenizer.json", "tokenizer_config.json"]
