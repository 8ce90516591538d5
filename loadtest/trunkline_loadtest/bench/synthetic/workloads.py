"""The standard workloads. Prompts are random token ids, and requests are streamed, greedy and ignore EOS."""

import json
import random
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    num_requests: int
    concurrency: int
    own_tokens: int  # Prompt tokens after the shared prefix.
    output_tokens: int
    num_prefixes: int = 1
    prefix_tokens: int = 0
    json_schema: str = ""  # Its shortest valid output must be longer than `output_tokens`.

    def prompts(self, vocab_size: int, rng: random.Random) -> list[list[int]]:
        # Special and raw-byte tokens sit at the two ends of a vocabulary, and some servers treat them specially.
        ids = range(vocab_size // 20, vocab_size - vocab_size // 20)
        prefixes = [rng.choices(ids, k=self.prefix_tokens) for _ in range(self.num_prefixes)]
        prompts = [
            prefixes[i % self.num_prefixes] + rng.choices(ids, k=self.own_tokens) for i in range(self.num_requests)
        ]
        rng.shuffle(prompts)
        return prompts


_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "guest"]},
        "notes": {"type": "string"},
    },
    "required": ["name", "age", "role", "notes"],
    "additionalProperties": False,
}
_PEOPLE = json.dumps({"type": "array", "items": _PERSON, "minItems": 50})

STANDARD = ("single", "batch", "rag")
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(name="single", num_requests=3, concurrency=1, own_tokens=128, output_tokens=128),
        Workload(name="batch", num_requests=32, concurrency=32, own_tokens=128, output_tokens=64),
        Workload(
            name="rag",
            num_requests=32,
            concurrency=16,
            own_tokens=32,
            output_tokens=32,
            num_prefixes=4,
            prefix_tokens=1024,
        ),
        Workload(name="long", num_requests=1, concurrency=1, own_tokens=4096, output_tokens=64),
        Workload(name="plain", num_requests=16, concurrency=16, own_tokens=16, output_tokens=128),
        Workload(name="schema", num_requests=16, concurrency=16, own_tokens=16, output_tokens=128, json_schema=_PEOPLE),
    )
}
