"""The kinds of request in a chaos run. A new feature adds a row to KINDS."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Arguments = dict[str, Any]

FRONTS = ("grpc", "http")
_WORDS = ("river", "stone", "cloud", "window", "garden", "letter", "winter", "market", "bridge", "candle", "café", "雪")
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "minLength": 20, "maxLength": 60}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
_TOOL = {"name": "forecast", "description": "Gives a city's weather.", "parameters": _CITY}
_LIST = 'start: item ("," item)~40\nitem: /[a-z]{2,8}/ | "(" item ")"'


@dataclass(frozen=True, kw_only=True)
class Request:
    kind: str
    task: str  # "generate", "embed" or "rerank".
    front: str
    arguments: Arguments  # As the Python client's method of that name takes them.


@dataclass(frozen=True)
class Draw:
    """Draws the parts of a request."""

    rng: random.Random
    max_tokens: int
    letter_ids: Mapping[str, int]  # The model's tokens for "a" and "b".
    images: Sequence[str] = ()  # Data URLs.

    def text(self, most_words: int = 12) -> str:
        return " ".join(self.rng.choices(_WORDS, k=self.rng.randint(3, most_words)))

    def texts(self, most: int) -> list[str]:
        return [self.text(30) for _ in range(self.rng.randint(2, most))]

    def completion(self, prefix: str = "", **options: Any) -> Arguments:
        return self._generation(f"{prefix}A story of {self.text()}:", {"ignore_eos": True} | options)

    def chat(self, **options: Any) -> Arguments:
        text = f"Tell me about {self.text()}."
        if not self.images:
            return self._generation([{"role": "user", "content": text}], options)
        parts = [{"image": {"url": url}} for url in self.rng.sample(self.images, self.rng.randint(1, 2))]
        options = {"logprobs": 1} | options  # A wrong embedding may leave the tokens as they were.
        return self._generation([{"role": "user", "parts": [*parts, {"text": text}]}], options)

    def _generation(self, prompt: object, options: Arguments) -> Arguments:
        length = self.rng.randint((self.max_tokens + 1) // 2, self.max_tokens)
        return {"prompt": prompt, "max_tokens": length, "seed": self.rng.randrange(1 << 31), **options}


def _half_matched_stop(draw: Draw) -> Arguments:
    """Nearly every character begins this stop string, so a failover finds it half matched."""
    bias = {draw.letter_ids["a"]: 40, draw.letter_ids["b"]: 37}
    return draw.completion(temperature=0.7, logit_bias=bias, stop=["a" * 12 + "b" * 5], presence_penalty=0.3)


# Each kind's task, and a function that draws its arguments. Every kind is sent through both fronts and both routers,
# by every tenant, streamed and not, and sometimes by a client that hangs up.
KINDS: Mapping[str, tuple[str, Callable[[Draw], Arguments]]] = {
    "greedy": ("generate", lambda draw: draw.completion(temperature=0)),
    "sampled chat": ("generate", lambda draw: draw.chat(temperature=0.9, top_k=40, min_p=0.02)),
    "choices": ("generate", lambda draw: draw.completion(top_p=0.9, n=3)),
    "logprobs": ("generate", lambda draw: draw.completion(logprobs=2, frequency_penalty=0.5, repetition_penalty=1.2)),
    "stop strings": ("generate", lambda draw: draw.completion(stop=[". ", "e t"], min_tokens=1, n=2)),
    "half-matched stop": ("generate", _half_matched_stop),
    "shared prefix": ("generate", lambda draw: draw.completion(" ".join(_WORDS * 4) + "\n")),
    "json schema": ("generate", lambda draw: draw.chat(json_schema=_CITY)),
    "grammar": ("generate", lambda draw: draw.chat(grammar=_LIST, n=2)),
    "tools": ("generate", lambda draw: draw.chat(tools=[_TOOL], tool_choice="required")),
    "batch pool": ("generate", lambda draw: draw.completion(pool="batch")),
    "embed": ("embed", lambda draw: {"texts": draw.texts(16)}),
    "embed options": ("embed", lambda draw: {"texts": draw.texts(4), "instruction": draw.text(), "dimensions": 8}),
    "rerank": ("rerank", lambda draw: {"query": draw.text(), "documents": draw.texts(16)}),
}


def draw_requests(draw: Draw, tasks: Collection[str], variants: int) -> list[Request]:
    return [
        Request(kind=kind, task=task, front=front, arguments=make(draw))
        for kind, (task, make) in KINDS.items()
        if task in tasks
        for front in FRONTS
        for _ in range(variants)
    ]
