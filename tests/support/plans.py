"""Runs `trunkline doctor --model` in this process, on the shapes of published models."""

import contextlib
import io
import json

from trunkline.commands.doctor.planning import command
from trunkline.main import parse_arguments


def llama(hidden, intermediate, layers, heads):
    shape = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    return {"model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 128256, **shape}


LLAMA_8B, LLAMA_70B, LLAMA_405B = llama(4096, 14336, 32, 32), llama(8192, 28672, 80, 64), llama(16384, 53248, 126, 128)
TINY = llama(192, 64, 1, 3) | {"num_key_value_heads": 1, "vocab_size": 300}


def doctor(folder, config, flags, file="config.json"):
    """Returns the exit status and the output, which is parsed if `flags` has --json."""
    (folder / file).write_text(json.dumps(config))
    status, output = 0, io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            command.run(parse_arguments(["doctor", "--model", str(folder / file), *flags.split()]))
    except SystemExit as error:
        status = error.code
    return status, json.loads(output.getvalue()) if "--json" in flags else output.getvalue()
