"""Each way of installing serves the model from outside the checkout. `make package-check` runs this file."""

import subprocess
import sys

import pytest

from tests.support import ROOT, SMOLLM
from tests.support.processes import running, serving
from trunkline import Client

pytestmark = pytest.mark.timeout(1800)


def environment_with(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-compile"]
    for arguments in requirements:
        subprocess.run([*pip, "-c", ROOT / "constraints.txt", *arguments], check=True, cwd=ROOT)
    return (str(folder / "bin/trunkline"),)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)  # By way of the sdist.
    return next(folder.glob("*.whl"))


def answer(address):
    with Client(address) as client:
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        return client.generate(chat, temperature=0, max_tokens=16).choices[0].text


def test_an_install_from_the_wheel_and_then_from_git_serves_the_model(tmp_path, wheel):
    for arguments in ([wheel], ["--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}"]):
        with serving(SMOLLM, program=environment_with(tmp_path / "venv", arguments)) as server:
            assert "Paris" in answer(server.address)


def test_a_router_needs_only_its_dependency_group(tmp_path, wheel):
    program = environment_with(tmp_path / "venv", ["--group", "router"], ["--no-deps", wheel])
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    with running("worker", SMOLLM) as worker, running("router", "--worker", worker.address, program=program) as router:
        router.wait_for("serves")
        assert "Paris" in answer(router.address)
