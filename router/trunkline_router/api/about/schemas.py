"""JSON Schemas of the request bodies, and of each front's errors."""

from typing import Any

import msgspec

from trunkline_router.api.anthropic.bodies import CountTokensRequest, MessagesRequest
from trunkline_router.api.openai.responses.bodies import MessageItem, ResponsesRequest
from trunkline_router.api.openai.text_fields import COHERE_TYPES, SCORE_FIELDS, TRUNCATIONS
from trunkline_router.generate.sampling import PARAMETERS, Kind, Parameter, integer_range
from trunkline_router.generate.truncation import SIDES

Json = dict[str, Any]
REFERENCE = "#/components/schemas/{name}"


def _of(*types: str) -> Json:
    return {"type": types[0] if len(types) == 1 else list(types)}


def _array(items: Json) -> Json:
    return {"type": "array", "items": items}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


_STRING, _INTEGER, _NUMBER, _BOOLEAN, _OBJECT = map(_of, ("string", "integer", "number", "boolean", "object"))
_POOL = {"enum": ["interactive", "batch"]}


def _parameter(row: Parameter) -> Json:
    limits = {"minimum": row.range[0], "maximum": row.range[1]} if row.range else {}
    default = {} if row.default is None else {"default": row.default}
    match row.kind:
        case Kind.STRING:
            return _STRING
        case Kind.STRINGS:
            return {"anyOf": [_STRING, _array(_STRING) | {"maxItems": row.max_items}]}
        case Kind.TOKEN_IDS:
            return _array(_INTEGER) | {"maxItems": row.max_items}
        case Kind.TOKEN_BIASES:
            return _OBJECT | {"additionalProperties": _NUMBER | limits, "maxProperties": row.max_items}
    return {Kind.FLOAT: _NUMBER, Kind.BOOL: _BOOLEAN}.get(row.kind, _INTEGER) | limits | default


def build_schemas() -> dict[str, Json]:
    """Return the schemas by name. Those of bodies that are validated with msgspec come from their types."""
    _, schemas = msgspec.json.schema_components(
        (ResponsesRequest, MessagesRequest, CountTokensRequest), ref_template=REFERENCE
    )
    shared = {key: _parameter(row) for row in PARAMETERS for key in (row.http_name, row.http_alias) if key}
    shared |= {"model": _STRING, "cache_salt": _STRING, "priority": _INTEGER, "pool": _POOL}
    shared |= {"structured_outputs": _OBJECT, "truncation_side": {"enum": list(SIDES)}}
    schemas[ResponsesRequest.__name__]["properties"] |= shared | {"n": {"const": 1}}
    schemas[MessageItem.__name__]["required"].remove("type")  # The front fills it in.
    return schemas | _completion_schemas(shared) | _one_shot_schemas() | _error_schemas()


def _completion_schemas(shared: Json) -> dict[str, Json]:
    function = _object("name", name=_STRING, description=_STRING, parameters=_OBJECT, strict=_BOOLEAN)
    call = _object("function", id=_STRING, function=_object("name", name=_STRING, arguments=_of("string", "object")))
    image = _object("url", url=_STRING, detail={"enum": ["auto", "low", "high", "original"]})
    part = _object("type", type=_STRING, text=_STRING, image_url={"anyOf": [image, _STRING]})
    message = _object(
        "role",
        role=_STRING,
        content={"anyOf": [_of("string", "null"), _array({"anyOf": [part, _STRING]})]},
        name=_STRING,
        reasoning=_STRING,
        tool_calls=_array(call),
        tool_call_id=_STRING,
    )
    chat = {
        "messages": _array(message),
        "tools": _array(_object("function", type={"const": "function"}, function=function)),
        "reasoning_effort": _STRING,
        "enable_thinking": _BOOLEAN,
        "chat_template_kwargs": _OBJECT,
        "mm_processor_kwargs": _OBJECT,
        **dict.fromkeys(("add_generation_prompt", "continue_final_message", "add_special_tokens"), _BOOLEAN),
    }
    generation = shared | {
        "stream": _BOOLEAN,
        "stream_options": _object(include_usage=_BOOLEAN, continuous_usage_stats=_BOOLEAN),
        "response_format": _object("type", type={"enum": ["text", "json_object", "json_schema"]}, json_schema=_OBJECT),
        "return_token_ids": _BOOLEAN,
        "return_tokens_as_token_ids": _BOOLEAN,
        "prompt_logprobs": _INTEGER | dict(zip(("minimum", "maximum"), integer_range("prompt_logprobs"), strict=True)),
    }
    return {
        "ChatCompletionRequest": _object(
            "messages",
            **generation,
            **chat,
            tool_choice=_of("string", "object"),
            parallel_tool_calls=_BOOLEAN,
            logprobs=_BOOLEAN,
            top_logprobs=_INTEGER,
            include_reasoning=_BOOLEAN,
        ),
        "CompletionRequest": _object(
            "prompt", **generation, prompt=_of("string", "array"), echo=_BOOLEAN, logprobs=_of("integer", "boolean")
        ),
        "TokenizeRequest": _object(**chat, model=_STRING, prompt=_STRING, return_token_strs=_BOOLEAN),
        "LoadAdapterRequest": _object(
            "lora_name", "lora_path", lora_name=_STRING, lora_path=_STRING, load_inplace=_BOOLEAN
        ),
        "UnloadAdapterRequest": _object("lora_name", lora_name=_STRING),
        "DetokenizeRequest": _object("tokens", model=_STRING, tokens=_array(_INTEGER)),
    }


def _one_shot_schemas() -> dict[str, Json]:
    shared = {
        **dict.fromkeys(("model", "cache_salt"), _STRING),
        **dict.fromkeys(("priority_level", "truncate_prompt_tokens"), _INTEGER),
        "truncate": {"enum": [True, False, *TRUNCATIONS]},
        "truncation_side": {"enum": list(SIDES)},
        "use_activation": _BOOLEAN,
        "pool": _POOL,
    }
    texts = {"anyOf": [_STRING, _array(_of("string", "object"))]}
    prompted = shared | dict.fromkeys(("prompt_name", "instruction"), _STRING)
    pairs = prompted | dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), _INTEGER)
    tensor = _object(
        "name", "shape", "datatype", name=_STRING, shape=_array(_INTEGER), datatype=_STRING, data=_of("array")
    )
    return {
        "EmbeddingRequest": _object(
            "input",
            **prompted,
            input=texts,
            input_type=_STRING,
            encoding_format={"enum": ["float", "base64"]},
            dimensions=_INTEGER,
            add_special_tokens=_BOOLEAN,
        ),
        "CohereEmbedRequest": _object(
            "texts",
            **prompted,
            texts=texts,
            input_type=_STRING,
            embedding_types=_array({"enum": list(COHERE_TYPES)}),
            output_dimension=_INTEGER,
            max_tokens=_INTEGER,
        ),
        "RerankRequest": _object(
            "query", "documents", **pairs, query=_STRING, documents=texts, top_n=_INTEGER, return_documents=_BOOLEAN
        ),
        "ScoreRequest": _object(**pairs, **{name: texts for pair in SCORE_FIELDS for name in pair})
        | {"anyOf": [{"required": list(pair)} for pair in SCORE_FIELDS]},
        "ClassifyRequest": _object("input", **shared, input=texts, add_special_tokens=_BOOLEAN),
        "InferRequest": _object(
            "inputs", id=_STRING, inputs=_array(tensor), outputs=_array(_object(name=_STRING)), parameters=_OBJECT
        ),
    }


def _error_schemas() -> dict[str, Json]:
    openai = _object(
        "message", "type", "code", message=_STRING, type=_STRING, code=_STRING, param=_of("string", "null")
    )
    anthropic = _object("type", "message", type=_STRING, message=_STRING)
    return {
        "OpenAIError": _object("error", error=openai),
        "AnthropicError": _object("type", "error", type={"const": "error"}, error=anthropic),
        "KServeError": _object("error", error=_STRING),
    }
