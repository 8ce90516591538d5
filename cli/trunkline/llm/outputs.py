"""The results of `LLM`'s methods, with vLLM's names and shapes."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from trunkline.llm.params import LoRARequest
from trunkline_protos.v1 import inference_pb2 as pb

_Output = TypeVar("_Output")


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # None for a generated token that is not among the `logprobs` most likely ones.
    decoded_token: str | None


@dataclass(kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str  # "stop" or "length".
    stop_reason: int | str | None  # The stop string or stop token. None for the end-of-sequence token.

    def finished(self) -> bool:
        return bool(self.finish_reason)


@dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids. For a chat, what the template rendered.
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first token has none.
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    lora_request: LoRARequest | None
    finished: bool = True


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    finished: bool = True


def request_output(
    request_id: str,
    request: pb.GenerateRequest,
    response: pb.GenerateResponse,
    detokenize: bool,
    adapter: LoRARequest | None,
) -> RequestOutput:
    prompt_logprobs = [None, *(_logprobs(each, detokenize) for each in response.prompt_logprobs[1:])]
    return RequestOutput(
        request_id=request_id,
        prompt=request.prompt or response.prompt or None,
        prompt_token_ids=list(response.prompt_token_ids),
        prompt_logprobs=prompt_logprobs if request.sampling.HasField("prompt_logprobs") else None,
        outputs=[_completion(choice, request.sampling, detokenize) for choice in response.choices],
        num_cached_tokens=response.usage.cached_tokens,
        lora_request=adapter,
    )


def _completion(choice: pb.Choice, sampling: pb.SamplingParams, detokenize: bool) -> CompletionOutput:
    has_logprobs, has_stopped = sampling.HasField("logprobs"), choice.finish_reason != pb.FINISH_REASON_LENGTH
    is_stop_token = has_stopped and choice.token_ids[-1] in sampling.stop_token_ids
    return CompletionOutput(
        index=choice.index,
        text=choice.text if detokenize else "",
        token_ids=list(choice.token_ids),
        cumulative_logprob=sum(each.logprob for each in choice.logprobs) if has_logprobs else None,
        logprobs=[_logprobs(each, detokenize) for each in choice.logprobs] if has_logprobs else None,
        finish_reason="stop" if has_stopped else "length",
        stop_reason=choice.stop_string or (choice.token_ids[-1] if is_stop_token else None),
    )


def _logprobs(entry: pb.TokenLogprob, detokenize: bool) -> dict[int, Logprob]:
    """The position's own token comes first, and then the most likely ones."""
    ranked = [(entry.rank or None, entry), *enumerate(entry.top, 1)]
    return {each.token_id: Logprob(each.logprob, rank, each.text if detokenize else None) for rank, each in ranked}
