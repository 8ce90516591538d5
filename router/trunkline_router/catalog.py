"""A model, as its workers serve it."""

from dataclasses import dataclass, field

from trunkline_router.balancer import Balancer
from trunkline_router.chat.dialect import Dialect
from trunkline_router.link import Link
from trunkline_router.text.tokenizer import Tokenizer
from trunkline_router.view import WorkerView


@dataclass(eq=False)
class ServedModel:
    """One revision of a model. Its requests move only among its own workers."""

    name: str
    vocab_size: int
    page_size: int
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer
    dialect: Dialect
    balancer: Balancer
    max_model_len: int = 0  # The least of its interactive workers', so that any of them can take any request.
    links: dict[WorkerView, Link] = field(default_factory=dict)  # Draining ones included.
