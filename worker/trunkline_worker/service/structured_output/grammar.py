"""Structured output: compiles grammars with llguidance, and gives each sequence its matcher."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from trunkline_protos.v1 import worker_pb2
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.service.structured_output.matchers import RequestGrammar, SequenceGrammar
from trunkline_worker.service.structured_output.thinking import ThinkingLimit
from trunkline_worker.startup.loaded import LoadedModel

_CACHED_GRAMMARS = 32
_THREADS = 4
_THREADS_PER_TENANT = 2  # So that one tenant's slow grammars leave threads for the others.


class GrammarError(Exception):
    """A grammar cannot be used. The message is sent to the client."""


class GrammarCompiler:
    """Compiles and caches grammars on a thread pool. llguidance releases the GIL, so the engine keeps running."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._indexing = threading.Lock()
        self._vocabulary = lru_cache(2)(_index_vocabulary)
        self._matcher = lru_cache(_CACHED_GRAMMARS)(_compile)

    def warm_up(self, model: LoadedModel) -> None:
        """Index the vocabulary for the model's default EOS tokens. Indexing holds the GIL, so do it before serving."""
        if model.eos_token_ids:
            with contextlib.suppress(GrammarError):  # This must fail only the requests that have a grammar.
                self._vocabulary(model.tokenizer_files["tokenizer.json"], model.vocab_size, tuple(model.eos_token_ids))

    async def attach(self, sequences: list[Sequence], grammar: worker_pb2.Grammar, model: LoadedModel) -> None:
        """Compile a grammar and give each sequence its own matcher. Raises GrammarError if it cannot be compiled.

        If the caller is cancelled, a compilation that has not begun is dropped.
        """
        definition, eos_token_ids = grammar.definition, tuple(grammar.eos_token_ids)
        budget = grammar.thinking_budget if grammar.HasField("thinking_budget") else None
        mask_bytes = -(-model.vocab_size // 8)
        tenant, is_wanted = sequences[0].tenant, True

        def compile_and_attach() -> None:
            try:
                with self._indexing:
                    vocabulary = self._vocabulary(
                        model.tokenizer_files["tokenizer.json"], model.vocab_size, eos_token_ids
                    )
                request = None
                if definition or budget is None:
                    request = RequestGrammar(self._matcher(vocabulary, definition), tenant, len(sequences))
                for sequence in sequences:
                    if is_wanted:
                        limit = ThinkingLimit(budget, vocabulary, sequence.num_prompt_tokens) if budget else None
                        sequence.grammar = SequenceGrammar(request, sequence, mask_bytes, limit) if request else limit
            except GrammarError:
                raise
            except BaseException as error:  # A Rust panic does not derive from Exception.
                raise GrammarError(f"the grammar could not be compiled: {error!r}") from error

        turns = self._turns.setdefault(tenant, asyncio.Semaphore(_THREADS_PER_TENANT))
        await turns.acquire()
        work = asyncio.wrap_future(queued := self._threads.submit(compile_and_attach))
        # The turn ends with the thread's work, which a cancellation cannot interrupt.
        work.add_done_callback(lambda _: turns.release())
        try:
            await asyncio.shield(work)
        finally:
            is_wanted = False
            queued.cancel()


def _index_vocabulary(tokenizer_json: bytes, vocab_size: int, eos_token_ids: tuple[int, ...]) -> LLTokenizer:
    try:
        spec = json.loads(tokenizer_json)
        # A text model may share its tokenizer with a multimodal one, whose image tokens it has no logits for.
        spec["added_tokens"] = [token for token in spec.get("added_tokens", []) if token["id"] < vocab_size]
        return LLTokenizer(json.dumps(spec, ensure_ascii=False), n_vocab=vocab_size, eos_token=list(eos_token_ids))
    except ValueError as error:
        raise GrammarError(f"this model's tokenizer cannot be used with grammars: {error}") from error


def _compile(vocabulary: LLTokenizer, definition: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, definition, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # This builds lexer states, which every copy then starts with.
    if matcher.is_error():
        problem = matcher.get_error().removesuffix("\n<non-verbose/>")
        raise GrammarError("no text can match the grammar" if problem.startswith("NoExtension") else problem)
    return matcher
