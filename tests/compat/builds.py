"""One version of Trunkline, run from its sources as a black box: the tree, or a release taken from git."""

import contextlib
import io
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import CACHE_DIR, ROOT
from tests.support.processes import ENVIRONMENT, free_ports, running
from trunkline import Client, TrunklineError

RELEASES = Path(__file__).with_name("releases")
_PROBES = Path(__file__).with_name("probes")
_PACKAGE_FOLDERS = ("cli", "kernels", "loadtest", "protos", "router", "worker")
_PROGRAM = (sys.executable, "-P", "-m", "trunkline")


@dataclass(frozen=True)
class Node:
    """A server whose ports were chosen for it, so that nothing depends on the wording of a version's log."""

    server: object
    grpc: str
    http: str

    def wait_for_workers(self, count=1):
        """Until this router has `count` workers for each of its models."""
        deadline = time.monotonic() + 500
        while True:
            with contextlib.suppress(TrunklineError), Client(self.grpc) as client:
                if {len(model.workers) for model in client.list_models() if not model.parent} == {count}:
                    return self
            assert self.server.process.poll() is None, self.server.log
            assert time.monotonic() < deadline, self.server.log
            time.sleep(0.2)


@dataclass(frozen=True)
class Build:
    root: Path

    @classmethod
    def of_commit(cls, commit):
        """Numba keys compiled kernels by their source's path, so the folder is the same on every run."""
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            raise LookupError(
                f"commit {commit} is not in this clone, and the compatibility checks run its code. "
                f"In a shallow clone, run `git fetch --unshallow`. git says: {archive.stderr.decode().strip()}"
            )
        root = CACHE_DIR / "releases" / commit
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(root)
        return cls(root)

    @property
    def environment(self):
        folders = [*(self.root / name for name in _PACKAGE_FOLDERS), self.root]
        own = {"PYTHONPATH": ":".join(map(str, folders)), "TRUNKLINE_CACHE_DIR": str(self.root / CACHE_DIR.name)}
        return ENVIRONMENT | own

    def start(self, *arguments, program=_PROGRAM, cwd=None):
        command, pipe = [*map(str, program), *map(str, arguments)], subprocess.PIPE
        return subprocess.Popen(command, cwd=cwd, env=self.environment, stdout=pipe, stderr=pipe, text=True)

    def run(self, *arguments, **options):
        """The output of a `trunkline` command that must succeed."""
        with self.start(*arguments, **options) as process:
            try:
                output, errors = process.communicate()
            finally:
                process.kill()
        assert process.returncode == 0, f"{arguments} failed:\n{errors}"
        return output

    def probe(self, name, *arguments, cwd=None):
        """The output of a script of probes/, which imports this build's code."""
        return self.run(*arguments, program=probe_program(name), cwd=cwd)

    @contextlib.contextmanager
    def node(self, *arguments, program=_PROGRAM, cwd=None):
        grpc_port, http_port = free_ports(2)
        ports = "--grpc-port", str(grpc_port), "--port", str(http_port)
        with running(*arguments, program=program, ports=ports, env=self.environment, cwd=cwd) as server:
            yield Node(server, f"127.0.0.1:{grpc_port}", f"127.0.0.1:{http_port}")


TREE = Build(ROOT)


def probe_program(name):
    return sys.executable, str(_PROBES / f"{name}.py")
