"""`LLM`: offline inference through a private `trunkline serve`, so that it takes the same path as any request."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

from trunkline.llm import requests
from trunkline.llm.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from trunkline.llm.params import PoolingParams, SamplingParams, TextPrompt, TokensPrompt
from trunkline.llm.results import UseTqdm
from trunkline.llm.runner import Adapters, Runner, Sampling, one_for_each
from trunkline.llm.server import Connection
from trunkline_protos.v1 import inference_pb2 as pb

_Prompt = str | TextPrompt | TokensPrompt | Sequence[int]
_Text = str | TextPrompt
_Conversation = Sequence[Mapping[str, Any]]
_Kwargs = Mapping[str, Any] | None


class LLM:
    """Loads a model in a process of its own, and answers lists of prompts. docs/library.md is the manual.

    The options are the flags of `trunkline serve`, with underscores, as in `LLM(model, max_model_len=4096)`. `seed`
    decides the samples of requests that set none; with None, they differ from run to run.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **options: Any) -> None:
        self._source, self._options = os.fspath(model), options
        self._connection = Connection(self._source, options)
        self._model = self._connection.model
        self._runner = Runner(self._connection, seed)

    def generate(
        self,
        prompts: _Prompt | Iterable[_Prompt],
        sampling_params: Sampling = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: _Kwargs = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, and returns the results in the same order."""
        self._require("generate", "generate")
        given = _listed(prompts)
        given = [given] if given and isinstance(given[0], Integral) else given

        def build(prompt: object) -> pb.GenerateRequest:
            return requests.completion_request(prompt, tokenization_kwargs or {}, self._model.max_model_len)

        return self._runner.generate(given, build, sampling_params, lora_request, priority, use_tqdm)

    def chat(
        self,
        messages: _Conversation | Iterable[_Conversation],
        sampling_params: Sampling = None,
        use_tqdm: UseTqdm = True,
        lora_request: Adapters = None,
        *,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: _Kwargs = None,
        mm_processor_kwargs: _Kwargs = None,
        tokenization_kwargs: _Kwargs = None,
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of several. As in vLLM, reasoning and tool calls stay in the text."""
        if chat_template is not None and chat_template != self._options.get("chat_template"):
            raise ValueError("a call cannot bring its own template; give it as LLM(model, chat_template=...)")
        self._require("chat", "generate")
        given = _listed(messages)
        given = [given] if given and isinstance(given[0], Mapping) else given
        fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }

        def build(conversation: object) -> pb.GenerateRequest:
            body = {"messages": conversation, **fields}
            return requests.chat_request(body, tokenization_kwargs or {}, self._model.max_model_len)

        return self._runner.generate(given, build, sampling_params, lora_request, priority, use_tqdm)

    def embed(
        self,
        prompts: _Text | Iterable[_Text],
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: _Kwargs = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        def read(response: pb.EmbedResponse) -> list[EmbeddingOutput]:
            return [EmbeddingOutput(list(each.values)) for each in response.embeddings]

        self._require("embed", "embed")
        steps = requests.embed_request, self._connection.stub.Embed, read
        return self._runner.pool(_listed(prompts), *steps, pooling_params, tokenization_kwargs, use_tqdm)

    def classify(
        self,
        prompts: _Text | Iterable[_Text],
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: _Kwargs = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        def read(response: pb.ClassifyResponse) -> list[ClassificationOutput]:
            return [ClassificationOutput(list(each.probabilities)) for each in response.results]

        self._require("classify", "classify-text")
        steps = requests.classify_request, self._connection.stub.Classify, read
        return self._runner.pool(_listed(prompts), *steps, pooling_params, tokenization_kwargs, use_tqdm)

    def score(
        self,
        data_1: _Text | Iterable[_Text],
        data_2: _Text | Iterable[_Text],
        /,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: _Kwargs = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores one query against each document, or two lists pair by pair."""
        self._require("score", "rerank", "embed")
        queries, documents = _listed(data_1), _listed(data_2)
        queries = one_for_each("data_1", queries[0] if len(queries) == 1 else queries, len(documents))

        def read(response: pb.ScoreResponse) -> list[ScoringOutput]:
            return list(map(ScoringOutput, response.scores))

        steps = requests.score_request, self._connection.stub.Score, read
        pairs = list(zip(queries, documents, strict=True))
        return self._runner.pool(pairs, *steps, pooling_params, tokenization_kwargs, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the parameters of a call that gives none, which the `generation_config` option decides."""
        return requests.default_params(self._model)

    def get_tokenizer(self) -> Any:
        """Loads the model's tokenizer with transformers, which must be installed."""
        from transformers import AutoTokenizer

        place = {"revision": self._options.get("revision") or "main", "cache_dir": self._options.get("download_dir")}
        return AutoTokenizer.from_pretrained(self._source, trust_remote_code=False, **place)

    def close(self) -> None:
        """Stops the model's processes, which frees its memory."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require(self, method: str, *tasks: str) -> None:
        if self._model.task not in tasks:
            raise ValueError(f"{method}() does not apply to {self._model.name}, whose task is {self._model.task}")


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable) else list(given)
