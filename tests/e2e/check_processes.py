"""Starting and stopping."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.checkpoints import edit_config, make_checkpoint
from tests.support.processes import ANY_PORTS, running, serving, trunkline
from trunkline import Client, TrunklineError


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


def test_ctrl_c_leaves_no_process_behind(tiny):
    with serving(tiny, "--workers", 2, "--served-model-name", "tiny") as server, Client(server.address) as client:
        (model,) = client.list_models()
        assert (model.name, len(model.workers)) == ("tiny", 2)
        assert len(list(client.stream("Hi", max_tokens=3, ignore_eos=True))) > 0
        children = server.children()
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(120) == 0
        assert [child.is_running() for child in children] == [False, False]
        assert "Traceback" not in server.log


def test_ctrl_c_while_loading(tiny):
    with running("serve", tiny) as server:
        server.wait_for("worker INFO Listening")
        (child,) = server.children()
        os.killpg(server.process.pid, signal.SIGINT)
        assert (server.process.wait(120), child.is_running()) == (0, False)


def test_workers_end_when_their_launcher_is_killed(tiny):
    with running("serve", tiny) as server:
        server.wait_for("worker INFO Listening")
        children = server.children()
        server.process.kill()
        _, alive = psutil.wait_procs(children, timeout=120)
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_the_two_roles_apart_with_a_pool_smaller_than_the_context(tiny):
    worker_flags = "--kv-cache-tokens", 64, "--device", "cpu"
    with running("worker", tiny, *worker_flags) as worker, running("router", "--worker", worker.address) as router:
        router.wait_for("serves")
        with Client(router.address) as client:
            assert client.list_models()[0].max_model_len == 64
            assert client.generate(client.tokenize("Hi"), ignore_eos=True).usage.completion_tokens == 61
            with pytest.raises(TrunklineError, match="context limit of 64"):
                next(client.stream([3] * 64))
        assert "256 positions, but the KV cache holds only 64" in worker.log


@pytest.mark.parametrize("role", [["serve"], ["worker", "model"], ["router", "--worker", "127.0.0.1:1"]])
def test_a_port_in_use_is_an_error(role):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = trunkline(*role, "--port", 0, "--grpc-port", taken.getsockname()[1])
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("trunkline: error: cannot listen on 127.0.0.1:")


def test_a_worker_that_dies_before_the_router_listens_is_an_error_of_one_line(tiny):
    command = [sys.executable, "-m", "trunkline", "serve", tiny, *map(str, ANY_PORTS)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            while not (children := psutil.Process(server.pid).children()):
                assert server.poll() is None
            children[0].kill()
            log = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert log.splitlines()[-1] == "trunkline: error: worker was killed by signal 9 while loading its models"
    assert "Traceback" not in log


def test_an_unsupported_model_stops_serve_with_its_name(tmp_path):
    edit_config(make_checkpoint(tmp_path), model_type="mamba")
    result = trunkline("serve", tmp_path, *ANY_PORTS)
    assert result.returncode == 1
    expected = f'trunkline: error: cannot serve {tmp_path}: config.json: model_type = "mamba"'
    assert result.stderr.splitlines()[-1].startswith(expected)


def test_an_unusable_tokenizer_stops_serve(tmp_path):
    (make_checkpoint(tmp_path) / "chat_template.jinja").write_text("{% if %}")
    result = trunkline("serve", tmp_path, *ANY_PORTS)
    assert (result.returncode, "chat_template.jinja cannot be used" in result.stderr.splitlines()[-1]) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--workers", "0"], "--workers: '0' is not a whole number from 1"),
        (["serve", "--host", ""], "--host: '' is not a host name"),
        (["serve", "--tenant-weight", "a=0"], "'0' is not a number from"),
        (["serve", "--device", "tpu"], "--device: 'tpu' is not"),
        (["serve", "a", "b", "--served-model-name", "c"], "needs exactly one MODEL"),
        (["router", "--worker", "localhost"], "is not host:port"),
        (["chat", "127.0.0.1:1"], "UNAVAILABLE"),
    ],
)
def test_mistakes_get_one_clear_line(arguments, message):
    result = trunkline(*arguments)
    assert result.returncode != 0
    assert message in result.stderr.splitlines()[-1]


def test_importing_the_client_starts_nothing_and_loads_no_model_code():
    code = "import sys, psutil, trunkline; print(psutil.Process().num_threads(), {'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 set()\n"
