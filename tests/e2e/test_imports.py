"""Each command imports only what it runs."""

import subprocess
import sys

from tests.support.processes import running

# A None in sys.modules makes importing that module fail.
WITHOUT = "import sys; sys.modules.update(dict.fromkeys({!r})); from trunkline.main import *; {}"


def test_every_help_works_without_the_slow_imports():
    slow = ["torch", "numba", "numpy", "yaml", "aiohttp", "pyarrow", "huggingface_hub", "transformers"]
    code = WITHOUT.format(slow, "[command_parser(name).print_help() for name in COMMANDS]")
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stderr, result.stdout.count("usage: trunkline")) == ("", 19)


def test_a_router_runs_without_torch_numba_or_yaml():
    program = sys.executable, "-c", WITHOUT.format(["torch", "numba", "yaml"], "main()")
    with running("router", "--worker", "127.0.0.1:1", program=program) as router:
        assert router.address.startswith("127.0.0.1:")
