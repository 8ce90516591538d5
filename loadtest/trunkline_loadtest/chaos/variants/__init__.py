"""Chaos runs with a feature turned on. Each is a file here and a line of VARIANTS. They import torch only when run."""

from trunkline_loadtest.chaos.variants import images, lora, offloading, on_demand

VARIANTS = {
    "images": images.VARIANT,
    "lora": lora.VARIANT,
    "offloading": offloading.VARIANT,
    "on-demand": on_demand.VARIANT,
}
