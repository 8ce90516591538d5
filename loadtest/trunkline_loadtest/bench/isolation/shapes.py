"""The costly shapes, and the sizes at which each is sent. A new field whose size a client chooses adds a row."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from trunkline_loadtest.bench.isolation import images, requests
from trunkline_loadtest.bench.isolation.models import CONTEXT_TOKENS
from trunkline_loadtest.bench.isolation.requests import Target, completion, embed, kserve, rerank, tokenize, words
from trunkline_loadtest.bench.isolation.traffic import Connections, Post, Traffic
from trunkline_loadtest.errors import BenchError
from trunkline_protos.images.limits import DEFAULT_CHAT_IMAGES, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from trunkline_protos.wire import MAX_REQUEST_BYTES
from trunkline_router.api.kserve import bodies as kserve_bodies
from trunkline_router.api.openai.replies import MAX_ECHOED_LOGPROBS
from trunkline_router.api.openai.requests import MAX_PROMPTS
from trunkline_router.chat.conversation import MAX_CHAT_PARTS, MAX_MESSAGES, MAX_TOOLS
from trunkline_router.generate.prompt import MAX_TOKENIZE_TOKENS
from trunkline_router.grammar.builder import MAX_CHOICE_VALUES, MAX_GRAMMAR_BYTES
from trunkline_router.oneshot.text_options import MAX_OPTION_CHARS
from trunkline_router.oneshot.validation import MAX_ROWS
from trunkline_router.text.strict_json import MAX_JSON_KEYS, MAX_JSON_VALUES

Build = Callable[[Target, int], Traffic]

USUAL, TENFOLD, NEAR, PAST = "usual", "ten times", "near limit", "past limit"
MAX_CONNECTIONS = 4096  # The server under test gets this lower limit, so that passing it needs fewer files.
_MAX_CHOICES = 128
_SPARE = 1000  # Room under a limit for the rest of the request.


@dataclass(frozen=True, kw_only=True)
class Shape:
    name: str
    description: str
    unit: str
    make: Build
    usual: int
    near: int | None = None  # Left out where ten times the usual size is near enough, or the limit takes minutes.
    past: int
    make_past: Build | None = None  # Where the request that is refused is not just a larger one.
    task: str = "generate"
    has_images: bool = False  # The language model then gets a vision tower.
    may_be_stopped: bool = False  # A budget or admission control may rightly end it below its limit.
    may_wait: bool = False  # Past its limit, the server may leave it unread in place of refusing it.

    def sizes(self) -> dict[str, int]:
        return (
            {USUAL: self.usual, TENFOLD: 10 * self.usual} | ({NEAR: self.near} if self.near else {}) | {PAST: self.past}
        )

    def build(self, target: Target, level: str) -> Traffic:
        make = self.make_past if level == PAST and self.make_past else self.make
        return make(target, self.sizes()[level])


# fmt: off
SHAPES = (
    Shape(
        name="rerank-pair", description="a query and one document of the same length, truncated", task="rerank",
        unit="words", usual=2000, near=MAX_REQUEST_BYTES // 4 - _SPARE, past=MAX_REQUEST_BYTES // 4 + _SPARE,
        make=lambda _, size: rerank(words(size), [words(size)], truncate=True),
    ),
    Shape(
        name="rerank-documents", description="a query of 7,000 words, truncated; past the limit, not", task="rerank",
        unit="documents", usual=20, near=MAX_ROWS, past=200,
        make=lambda _, size: rerank(words(7000), ["a mug"] * size, truncate=True),
        make_past=lambda _, size: rerank(words(7000), ["a mug"] * size),
    ),
    Shape(
        name="embed-instruction", description="an instruction before each of 64 texts, truncated", task="embed",
        unit="characters", usual=200, near=MAX_OPTION_CHARS, past=MAX_OPTION_CHARS + 1,
        make=lambda _, size: Post(
            "/v1/embeddings", {"input": ["a"] * 64, "instruction": ("a " * size)[:size], "truncate": "START"}
        ),
    ),
    Shape(
        name="embed-long", description="texts of 130,000 characters, truncated; past the limit, not", task="embed",
        unit="texts", usual=6, near=MAX_REQUEST_BYTES // (130_000 + _SPARE), past=60,
        make=lambda _, size: embed([words(65_000)] * size, truncate=True),
        make_past=lambda _, size: embed([words(65_000)] * size),
    ),
    Shape(
        name="embed-many", description="texts of 100 words", task="embed",
        unit="texts", usual=MAX_ROWS // 10, past=MAX_ROWS + 1,
        make=lambda _, size: embed([words(100)] * size),
    ),
    Shape(
        name="kserve-json", description="a JSON tensor of short texts; past the limit, of numbers", task="embed",
        unit="values", usual=MAX_ROWS // 10, past=2 * kserve_bodies.MAX_JSON_VALUES,
        make=lambda target, size: kserve(target, ["a mug"] * size),
        make_past=lambda target, size: kserve(target, [0] * size),
    ),
    Shape(
        name="grammar-ambiguous", description="a grammar whose masks get slower with every token", may_be_stopped=True,
        unit="choices", usual=6, near=_MAX_CHOICES, past=_MAX_CHOICES + 1, make=requests.ambiguous_grammar,
    ),
    Shape(
        name="grammar-schema", description="a JSON Schema of required integers",
        unit="properties", usual=100, past=100_000, make=requests.schema_properties,
    ),
    Shape(
        name="grammar-choice", description="one of many short strings",
        unit="values", usual=1000, near=MAX_CHOICE_VALUES, past=MAX_CHOICE_VALUES + 1, make=requests.choice_values,
    ),
    Shape(
        name="chat-tool-messages", description="tool results of 60 characters; past the limit, two chats with 3,000",
        unit="messages", usual=MAX_MESSAGES // 10, past=MAX_MESSAGES,
        make=lambda _, size: tokenize(messages=requests.tool_messages(size, 60)), make_past=requests.long_tool_chats,
    ),
    Shape(
        name="chat-parts", description="messages of 100 content parts",
        unit="parts", usual=MAX_CHAT_PARTS // 10, past=4 * MAX_CHAT_PARTS, make=requests.content_parts,
    ),
    Shape(
        name="chat-tools", description="tools with ten parameters",
        unit="tools", usual=MAX_TOOLS // 10, past=20 * MAX_TOOLS, make=requests.tools,
    ),
    Shape(
        name="images-pixels", description="a PNG of one color, which is small until it is decoded", has_images=True,
        unit="pixels", usual=1_000_000, near=MAX_IMAGE_PIXELS, past=4 * MAX_IMAGE_PIXELS, make=images.plain_png,
    ),
    Shape(
        name="images-bytes", description="a PNG of noise", has_images=True,
        unit="KiB", usual=300, near=(MAX_IMAGE_BYTES >> 10) - 100, past=(MAX_IMAGE_BYTES >> 10) + 1000,
        make=images.noisy_png,
    ),
    Shape(
        name="images-many", description="different photos of 640 by 480 pixels", has_images=True,
        unit="images", usual=DEFAULT_CHAT_IMAGES // 10, past=10 * DEFAULT_CHAT_IMAGES, make=images.many_photos,
    ),
    Shape(
        name="images-header", description="a JPEG whose header has many empty comments", has_images=True,
        unit="comments", usual=400, past=4_000_000, make=images.long_header,
    ),
    Shape(
        name="responses-found-tools", description="results of tool searches that each repeat one tool 99 times",
        unit="tools", usual=(MAX_CHAT_PARTS - _SPARE) // 10, past=MAX_CHAT_PARTS + _SPARE,
        make=requests.found_tools,
    ),
    Shape(
        name="responses-echo", description="a stream whose events repeat a schema with a long description",
        unit="KiB", usual=(MAX_GRAMMAR_BYTES >> 10) // 11, past=30 << 10, make=requests.echoed_schema,
    ),
    Shape(
        name="messages-thinking", description="thinking blocks whose 30 characters are in their signatures",
        unit="blocks", usual=MAX_CHAT_PARTS // 10, past=MAX_CHAT_PARTS + _SPARE, make=requests.hidden_thinking,
    ),
    Shape(
        name="prompt-text", description="a long text to tokenize; past the limit, to complete",
        unit="words", usual=5000, near=MAX_TOKENIZE_TOKENS - _SPARE, past=1_000_000,
        make=lambda _, size: tokenize(prompt=words(size)),
        make_past=lambda target, size: completion(target, prompt=words(size)),
    ),
    Shape(
        name="prompt-token-ids", description="token ids to detokenize; past the limit, 30 MB of them to complete",
        unit="ids", usual=CONTEXT_TOKENS // 10, past=15_000_000,
        make=lambda _, size: Post("/detokenize", {"tokens": [5] * size}),
        make_past=lambda target, size: completion(target, prompt=[5] * size),
    ),
    Shape(
        name="prompt-list", description="short prompts in one request",
        unit="prompts", usual=MAX_PROMPTS // 10, past=1_000_000,
        make=lambda target, size: completion(target, prompt=["Once"] * size),
    ),
    Shape(
        name="choices-stops", description="the most stop strings, stop tokens and biases",
        unit="choices", usual=_MAX_CHOICES // 10, past=_MAX_CHOICES + 1, make=requests.stops_and_biases,
    ),
    Shape(
        name="choices-logprobs", description="128 choices with 20 logprobs, in one reply",
        unit="tokens", usual=4, past=8000, make=requests.reply_logprobs,
    ),
    Shape(
        name="choices-endless", description="a stream of 8,000 tokens a choice with 20 logprobs, until it hangs up",
        unit="choices", usual=_MAX_CHOICES // 10, past=_MAX_CHOICES + 1, make=requests.endless_choices,
    ),
    Shape(
        name="choices-echo", description="128 choices that each repeat the prompt with 20 logprobs",
        unit="tokens", usual=10, near=MAX_ECHOED_LOGPROBS // (_MAX_CHOICES * 21), past=8000,
        make=requests.echoed_logprobs,
    ),
    Shape(
        name="json-values", description="a list of numbers in a field that is ignored",
        unit="values", usual=(MAX_JSON_VALUES - _SPARE) // 10, past=7_000_000,
        make=lambda target, size: completion(target, metadata=[0.5] * size),
    ),
    Shape(
        name="json-keys", description="an object in a field that is ignored",
        unit="keys", usual=(MAX_JSON_KEYS - _SPARE) // 10, past=2 * MAX_JSON_KEYS,
        make=lambda target, size: completion(target, metadata=dict.fromkeys(range(size), 0)),
    ),
    Shape(
        name="grpc-messages", description="empty chat messages over gRPC",
        unit="messages", usual=MAX_MESSAGES // 10, past=MAX_REQUEST_BYTES // 8 - _SPARE, make=requests.grpc_messages,
    ),
    Shape(
        name="connections-silent", description="connections that send nothing",
        unit="connections", usual=110, near=MAX_CONNECTIONS - 100, past=MAX_CONNECTIONS + 1000,
        make=lambda _, size: Connections(size),
    ),
    Shape(
        name="connections-unfinished", description="30 bodies that each lack their last byte", may_wait=True,
        unit="KiB", usual=300, past=30 << 10, make=lambda _, size: Connections(30, size << 10),
    ),
    Shape(
        name="connections-streams", description="HTTP streams of 2 tokens at once; past the limit, of 100,000",
        unit="streams", usual=200, past=2000, may_be_stopped=True,
        make=lambda target, size: completion(target, copies=size, stream=True, max_tokens=2),
        make_past=lambda target, size: completion(
            target, copies=size, stream=True, max_tokens=100_000, ignore_eos=True, hangs_up=True
        ),
    ),
)
# fmt: on

# An ordinary request for each task.
WARM_UPS: Mapping[str, Callable[[Target], Traffic]] = {
    "generate": lambda target: completion(target, structured_outputs={"regex": "a+"}, logprobs=1, max_tokens=4),
    "embed": lambda _: embed(["a mug"]),
    "rerank": lambda _: rerank("a cup", ["a mug"]),
}


def select_shapes(patterns: Sequence[str], tasks: Collection[str]) -> list[Shape]:
    """The shapes that match any pattern, or all if there is none, among those that the models can serve."""
    shapes = [shape for shape in SHAPES if shape.task in tasks]
    for pattern in patterns:
        if not any(fnmatchcase(shape.name, pattern) for shape in shapes):
            raise BenchError(f"no shape for these models matches {pattern!r}; --list shows them")
    return [shape for shape in shapes if any(fnmatchcase(shape.name, pattern) for pattern in patterns or ["*"])]
