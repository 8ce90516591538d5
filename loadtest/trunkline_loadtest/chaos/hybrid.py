"""A hybrid model for chaos runs. It has random weights, so that no large download is needed."""

from pathlib import Path

import torch

from trunkline_loadtest.errors import BenchError
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.weights.source import ModelSource

_SHAPE = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,
}
_SLOW_DECAY = -4.0  # The logarithm of a decay rate at which a wrong state still shows hundreds of tokens later.


def write_random_hybrid(tokenizer_model: str, folder: Path, seed: int = 0) -> None:
    try:
        import transformers
    except ImportError as error:
        raise BenchError("a random model needs transformers; install trunkline[oneshot]") from error
    source = ModelSource(tokenizer_model)
    vocab_size = parse_config(source.config).vocab_size
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", vocab_size=vocab_size, eos_token_id=source.eos_token_ids(), **_SHAPE
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(_SLOW_DECAY)
    model.to(torch.bfloat16).save_pretrained(folder)
    for name, data in source.tokenizer_files().items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
