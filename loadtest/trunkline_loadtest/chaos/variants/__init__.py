"""Chaos runs with a feature turned on. Each is a file here and a line of VARIANTS. They import torch only when run."""

from trunkline_loadtest.chaos.variants import on_demand

VARIANTS = {
    "on-demand": on_demand.VARIANT,
}
