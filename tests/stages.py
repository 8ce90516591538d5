"""A pytest plugin: which stage of .ci/run each file of `make test` belongs to, and the order in which files start.

It is not in conftest.py, because pytest would read the `kernels` of `--stage kernels` as a folder before loading that.
"""

import re
from pathlib import Path

STAGES = ("fast", "kernels", "models", "e2e")
_TESTS = Path(__file__).parent
# The first folder that holds a file gives its stage. Files elsewhere go by the helpers that they import.
_FOLDERS = {"e2e": "e2e", "kernels": "kernels", "worker/core": "", "worker/service": "", "worker": "models"}
_FOLDERS["router/api/test_agent_frameworks.py"] = "e2e"  # It starts a process of its own.
_FOLDERS["router/api/test_rag_frameworks.py"] = "e2e"
_STARTS_PROCESSES = re.compile(r"(?m)^\s*from tests\.support\b.*\bprocesses\b")
_LOADS_MODELS = re.compile(r"(?m)^\s*from tests\.support\b.*\b(checkpoints|oneshots|load|SMOLLM|vision_models)\b")

# Two pytest workers take files in this order. One compiles the CPU kernels while the other runs files that need
# none, so that it seldom waits for a compile. Long files come next, and the short ones that are left even out the end.
_FIRST = (
    "kernels/test_operations.py",
    "kernels/",
    "worker/runtime/test_sampler.py",
    "e2e/check_parallel.py",
    "e2e/check_ranks.py",
    "e2e/check_real_models.py",
    "e2e/check_fleet.py",
    "e2e/",
    "worker/runtime/",
    "worker/models/",
    "cli/",
    "loadtest/",
)


def stage_of(path):
    """Reads the file and does not import it, so that no stage pays for another's imports."""
    if stage := next((stage for folder, stage in _FOLDERS.items() if path.is_relative_to(_TESTS / folder)), ""):
        return stage
    source = path.read_text()
    return "e2e" if _STARTS_PROCESSES.search(source) else "models" if _LOADS_MODELS.search(source) else "fast"


def start_order(path):
    name = path.relative_to(_TESTS).as_posix()
    return next((index for index, prefix in enumerate(_FIRST) if name.startswith(prefix)), len(_FIRST))


def pytest_addoption(parser):
    parser.addoption("--stage", choices=STAGES, help="run only the files of this stage of .ci/run")


def pytest_ignore_collect(collection_path, config):
    stage = config.getoption("stage")
    return True if stage and collection_path.suffix == ".py" and stage_of(collection_path) != stage else None


def pytest_collection_modifyitems(items):
    """The sort is stable, so each file's tests stay together and in order."""
    items.sort(key=lambda item: start_order(item.path))
