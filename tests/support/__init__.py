"""What the tests share: tiny checkpoints, fake runners, and servers to talk to."""

from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
CACHE_DIR = ROOT / ".trunkline_cache"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
