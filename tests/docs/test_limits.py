"""docs/limits.md against the source. A comment in a table cell names the constants whose values the cell gives."""

import ast
import contextlib
import re
from pathlib import Path

from trunkline_protos.transport.limits import Timeouts
from trunkline_router.config import AdmissionConfig, RouterConfig
from trunkline_router.generate.sampling import PARAMETERS
from trunkline_worker.config import ServiceConfig

ROOT = Path(__file__).parents[2]
CELLS = re.findall(r"\| ([^|\n]*)<!-- (.*?) -->", (ROOT / "docs/limits.md").read_text())
UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "ms": 0.001}
SERVERS = ("protos", "router", "worker/trunkline_worker/service", "worker/trunkline_worker/oneshot")
TIERS = ("core/tiers", "runtime/tiers", "startup")
NOT_LIMITS = {"queue.MAX_PADDING"}


def constants(*folders):
    """Numeric constants by `module.NAME`. The files are parsed, since importing some of them would load torch."""
    found = {}
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for name, source in re.findall(r"(?m)^([A-Z_]+) = (\d.*)", path.read_text()):
            with contextlib.suppress(NameError):
                found[f"{path.stem}.{name}"] = eval(ast.unparse(ast.parse(source)), {})
    return found


def numbers_in(text):
    found = re.findall(r"(\d[\d,]*)(?: (KiB|MiB|GiB|ms)\b)?", text)
    return [round(int(digits.replace(",", "")) * UNITS[unit], 6) for digits, unit in found]


def test_the_page_has_the_values_of_the_source():
    values = constants(*SERVERS, "cli/trunkline/options", "loadtest/trunkline_loadtest/datasets")
    values = constants(*(f"worker/trunkline_worker/{each}" for each in TIERS)) | values
    for config in (Timeouts(), RouterConfig(), AdmissionConfig(), ServiceConfig()):
        values |= {f"{type(config).__name__}.{name}": value for name, value in vars(config).items()}
    values |= {f"Sampling.{row.name}": row.max_items or (row.range and row.range[1]) for row in PARAMETERS}
    wrong = [
        (name, values[name], text)
        for text, names in CELLS
        for name in names.split()
        if values[name] not in numbers_in(text)
    ]
    assert wrong == []


def test_every_public_limit_of_a_server_is_on_the_page():
    listed = {name for _, names in CELLS for name in names.split()}
    assert {name for name in constants(*SERVERS) if ".MAX_" in name} - listed == NOT_LIMITS
