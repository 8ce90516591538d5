"""vLLM's environment variables for LoRA. Each counts only if the flag that replaces it is absent."""

import argparse
import os

from trunkline_worker.config import StartupError

_FOLDER, _HUB_LIST = "VLLM_LORA_RESOLVER_CACHE_DIR", "VLLM_LORA_RESOLVER_HF_REPO_LIST"
_UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def apply_worker_variables(args: argparse.Namespace) -> None:
    if not args.enable_lora:
        return
    if os.environ.get(_HUB_LIST):
        raise StartupError(f"{_HUB_LIST}: a request never starts a download; put the adapters in --lora-dir")
    args.lora_dir = args.lora_dir or os.environ.get(_FOLDER) or None


def apply_router_variables(args: argparse.Namespace) -> None:
    """`trunkline serve` without --enable-lora has no use for the variable."""
    if os.environ.get(_UPDATING, "").strip().lower() in ("1", "true") and getattr(args, "enable_lora", True):
        args.allow_runtime_lora_updating = True
