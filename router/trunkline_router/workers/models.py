"""The models that the router serves, as its workers describe them."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace

from trunkline_protos.v1.worker_pb2 import LanguageModel, RequestDefaults
from trunkline_router.chat.chat_format import ChatFormat
from trunkline_router.chat.markers import detect_chat_format
from trunkline_router.scheduling.balancer import Balancer
from trunkline_router.scheduling.worker_view import WorkerView
from trunkline_router.text.tokenizer import Tokenizer, TokenizerError
from trunkline_router.workers.connection import WorkerConnection
from trunkline_router.workers.images import ImageSupport

GENERATE = "generate"  # The task of a language model. Every other task is one-shot.


@dataclass(eq=False, kw_only=True)
class ServedModel:
    """One revision of a model, with its queue and workers. A request fails over only within one revision."""

    name: str
    task: str
    balancer: Balancer
    # For a language model this is the smallest limit among its interactive workers, so any of them can run any request.
    max_model_len: int = 0
    connections: dict[WorkerView, WorkerConnection] = field(default_factory=dict)  # Includes draining workers.
    aliases: list[str] = field(default_factory=list)  # The other names that any of its workers gives it.
    # Workers that poll or obey loads can replace this revision while they serve. They say when they loaded it.
    is_reloadable: bool = False
    loaded_at: dict[WorkerView, int] = field(default_factory=dict)

    @property
    def num_awake(self) -> int:
        """The ready workers that have the model in memory and take its requests at once."""
        return sum(map(self.balancer.placement.is_awake, self.balancer.views))


@dataclass(eq=False, kw_only=True)
class ServedLanguageModel(ServedModel):
    """A model that generates text, with what the router needs to tokenize its prompts and parse its output."""

    vocab_size: int
    page_size: int
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer
    chat_format: ChatFormat
    defaults: RequestDefaults = field(default_factory=RequestDefaults)

    def image_support(self, is_batch: bool = True) -> ImageSupport | None:
        """Return what most of the workers that read images, and that would take such a request, can do with them."""
        views = [view for view in self.balancer.views if is_batch or not view.capacity.batch_pool]
        found = (self.connections[view].image_support for view in views or self.connections)
        counts = Counter(filter(None, found))
        return max(counts, key=lambda each: (counts[each], each.feature), default=None)

    def limit_output(self, max_tokens: int, is_clients_choice: bool) -> int:
        """Lower a request's `max_tokens` to the `max_new_tokens` of the model's generation config, where it applies."""
        if self.defaults.max_tokens and (self.defaults.is_max_tokens_a_limit or not is_clients_choice):
            return min(max_tokens, self.defaults.max_tokens)
        return max_tokens


def new_language_model(hello: LanguageModel, tokenizer: Tokenizer, balancer: Balancer) -> ServedLanguageModel:
    defaults, eos_ids = hello.defaults, (*hello.eos_token_ids, tokenizer.eos_token_id)
    try:
        chat_format = detect_chat_format(tokenizer, defaults.tool_call_parser, defaults.reasoning_parser)
    except ValueError as error:
        raise TokenizerError(f"the parser flags of {hello.name} cannot be used: {error}") from None
    balancer.placement.name = hello.name
    return ServedLanguageModel(
        name=hello.name,
        task=GENERATE,
        balancer=balancer,
        vocab_size=hello.vocab_size,
        page_size=hello.page_size,
        eos_token_ids=frozenset(token for token in eos_ids if token is not None and token < hello.vocab_size),
        tokenizer=tokenizer,
        chat_format=replace(chat_format, default_variables=json.loads(defaults.template_variables_json or "{}")),
        defaults=defaults,
    )
