"""Reads the bodies of the routes for text models, with the fields of OpenAI, vLLM, Cohere and Jina."""

from collections.abc import Mapping
from typing import Any

from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.embeddings import check_num_rows
from trunkline_router.api.json_body import JsonFields, convert
from trunkline_router.oneshot.validation import MAX_ROWS

SCORE_FIELDS = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))
COHERE_TYPES = ("float", "base64", "binary", "ubinary")
TRUNCATIONS = {"NONE": "", "START": "left", "END": "right"}  # Cohere's, with the side that each removes.
_MEDIA = ("image", "image_url", "audio", "video")

# Fields that would change the answer, with the values that do not.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "priority": (0,),
    "padding": ("do_not_pad",),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "embedding_type": ("float",),
    "late_chunking": (False,),
    "rank_fields": (["text"],),
    "max_chunks_per_doc": (1,),
    **dict.fromkeys(("return_multivector", "item_first", "add_generation_prompt", "continue_final_message"), (False,)),
    **dict.fromkeys(("messages", "chat_template", "images", "inputs", "lora_path", "label_token_ids"), ()),
}
# Other servers' names for what a field here does: TEI's, Voyage's and SGLang's.
_OTHER_NAMES: Mapping[str, tuple[str, tuple[Any, ...]]] = {
    "raw_scores": ("use_activation", (False,)),
    "truncation_direction": ("truncation_side", ("Right", "right")),
    "truncation": ("truncate", (True,)),
    "top_k": ("top_n", ()),
    "output_dimension": ("dimensions", ()),
    "output_dtype": ("embedding_types on /v2/embed", ("float",)),
    "instruct": ("instruction", ()),
}


def read_embeddings(body: JsonFields) -> tuple[pb.EmbedRequest, str]:
    """Return the request and its `encoding_format`."""
    texts = _read_input(body)
    if (encoding := body.text("encoding_format") or "float") not in ("float", "base64"):
        raise body.invalid("encoding_format", "expected float or base64")
    request = pb.EmbedRequest(texts=texts, **_read_shared(body))
    if task := body.text("task"):  # Jina's name for it.
        request.options.input_type = request.options.input_type or task
    return request, encoding


def read_cohere_embed(body: JsonFields) -> tuple[pb.EmbedRequest, list[str]]:
    """Return the request and its `embedding_types`."""
    dimensions = body.integer("output_dimension", 1)
    request = pb.EmbedRequest(**_read_shared(body, truncates=True), texts=_read_texts(body, "texts"))
    request.options.dimensions = dimensions or request.options.dimensions
    request.options.max_tokens_per_doc = body.integer("max_tokens", 1) or request.options.max_tokens_per_doc
    types = body.get("embedding_types", list) or ["float"]
    if len(types) > len(COHERE_TYPES) or not all(each in COHERE_TYPES for each in types):
        raise body.invalid("embedding_types", f"expected some of {', '.join(COHERE_TYPES)}")
    return request, types


def read_rerank(body: JsonFields, is_cohere_v2: bool) -> tuple[pb.RerankRequest, bool]:
    """Return the request, and whether the reply should include the documents."""
    request = pb.RerankRequest(
        documents=_read_texts(body, "documents"),
        query=body.require("query", str),
        top_n=body.integer("top_n") or 0,
        **_read_shared(body, truncates=is_cohere_v2),
    )
    return request, body.get("return_documents", bool) is not False


def read_score(body: JsonFields) -> tuple[pb.ScoreRequest, tuple[str, str]]:
    """Return the request, and the names that the body gave its two lists of texts."""
    names = next((pair for pair in SCORE_FIELDS if body.raw(pair[1]) is not None), SCORE_FIELDS[0])
    queries, documents = (_read_texts(body, name) for name in names)
    return pb.ScoreRequest(queries=queries, documents=documents, **_read_shared(body)), names


def read_classify(body: JsonFields) -> pb.ClassifyRequest:
    return pb.ClassifyRequest(texts=_read_input(body), **_read_shared(body))


def read_pooling(body: JsonFields) -> pb.ClassifyRequest:
    body.reject_unsupported({"task": ("token_classify",)}, "use /v1/embeddings, /classify or /score")
    body.reject_unsupported({"encoding_format": ("float",)})
    return pb.ClassifyRequest(texts=_read_input(body), token_probabilities=True, **_read_shared(body))


def _read_input(body: JsonFields) -> list[str]:
    given = body.raw("input")
    given = given if isinstance(given, list) else [given]
    if any(isinstance(each, int | list) for each in given[:MAX_ROWS]):
        hint = "with LangChain, set check_embedding_ctx_length=False"
        raise body.invalid("input", f"send text, not token ids, which usually come from a different tokenizer ({hint})")
    body.reject_unsupported({"messages": ()}, "send text in input")
    return _read_texts(body, "input")


def _read_texts(body: JsonFields, key: str) -> list[str]:
    """Read a text, or a list in which each is a string or an object with `text`."""
    if (given := body.raw(key)) is None:
        raise body.invalid(key, "this field is required")
    check_num_rows(key, given := given if isinstance(given, list) else [given])
    if any(isinstance(each, dict) and any(map(each.get, _MEDIA)) for each in given):
        raise body.invalid(key, "only text is supported, not images, audio or video")
    return [convert(key, each.get("text") if isinstance(each, dict) else each, str) for each in given]


def _read_shared(body: JsonFields, truncates: bool = False) -> dict[str, Any]:
    """`truncates` is the route's default."""
    body.skip("user", "request_id", "mm_processor_kwargs")
    if body.unread <= {"model", "encoding_format"}:  # Looking for every option is a tenth of a short request's cost.
        return {"model": body.text("model"), "truncate": truncates, "options": pb.TextOptions()}
    body.reject_unsupported(_UNSUPPORTED)
    for key in sorted(body.unread & _OTHER_NAMES.keys()):
        name, no_op_values = _OTHER_NAMES[key]
        body.reject_unsupported({key: no_op_values}, f"use {name}")
    options = pb.TextOptions(
        prompt_name=body.text("prompt_name"),
        input_type=body.text("input_type"),
        instruction=_read_instruction(body),
        truncation_side=body.text("truncation_side"),
        max_tokens_per_query=body.integer("max_tokens_per_query") or 0,
        max_tokens_per_doc=body.integer("max_tokens_per_doc") or 0,
        dimensions=body.integer("dimensions", 1) or 0,
        add_special_tokens=body.get("add_special_tokens", bool),
        cache_salt=body.text("cache_salt"),
    )
    for key in ("softmax", "activation", "normalized", "normalize", "use_activation"):
        if (value := body.get(key, bool)) is not None:
            options.use_activation = value
    if isinstance(truncate := body.raw("truncate"), str):
        if truncate not in TRUNCATIONS:
            raise body.invalid("truncate", f"expected true, false, {', '.join(TRUNCATIONS)}")
        options.truncation_side = options.truncation_side or TRUNCATIONS[truncate]
        truncates = truncate != "NONE"
    elif truncate is not None:
        truncates = body.flag("truncate")
    options.reject_long_texts = truncate is not None and not truncates
    if (cut := body.integer("truncate_prompt_tokens", -1)) == 0:
        raise body.invalid("truncate_prompt_tokens", "expected 1 or more, or -1 for the model's own limit")
    options.truncate_prompt_tokens = max(cut or 0, 0)
    return {
        "model": body.text("model"),
        "truncate": truncates or cut is not None,
        "priority_level": body.integer("priority_level"),
        "pool": body.pool(),
        "options": options,
    }


def _read_instruction(body: JsonFields) -> str | None:
    if (body.get("chat_template_kwargs", dict) or {}).keys() - {"instruction"}:
        raise body.invalid("chat_template_kwargs", "only instruction is supported")
    nested, instruction = body.child("chat_template_kwargs").get("instruction", str), body.get("instruction", str)
    return (instruction if nested is None else nested) or None
