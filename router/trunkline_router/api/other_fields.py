"""The request fields of OpenAI, vLLM and SGLang that are not obeyed. Each is accepted, or refused with advice."""

from collections.abc import Container
from typing import Any, NamedTuple

from trunkline_router.api.json_body import JsonFields

# These change nothing without images, audio or video. `read_image_options` reads them for a chat with images.
MEDIA_OPTIONS = (
    *("media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs"),
    *("images_config", "video_config", "max_dynamic_patch", "min_dynamic_patch", "use_audio_in_video"),
)
NO_EFFECT = (
    *MEDIA_OPTIONS,
    # Labels, and hints for caching, routing and speed.
    *("user", "metadata", "safety_identifier", "request_id", "rid", "session_id", "custom_labels"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("service_tier", "prediction"),
    *("routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank", "disagg_local_prefill", "stream_interval"),
    # Options of something that is refused below, or that vLLM itself ignores on these routes.
    *("routed_experts_prompt_start", "routed_experts_start_len", "sampling_logprobs_mode"),
    *("return_flat_raw_top_logprobs_b64", "return_token_offsets", "early_stopping"),
    "spaces_between_special_tokens",  # It has no effect on a fast tokenizer.
)


class Refusal(NamedTuple):
    """Fields that are refused unless they are empty or have one of the values in `unless`, which change nothing."""

    keys: str
    advice: str
    unless: tuple[Any, ...] = (False,)


TEMPLATE_ADVICE = "start the server with --chat-template"
_NO_BEAMS = "there is no beam search, so sample several choices with n"
REFUSALS = (
    Refusal("suffix", "write the model's fill-in-the-middle tokens in the prompt", ()),
    Refusal("audio modalities", "only text is generated", (["text"],)),
    Refusal("functions function_call", "use tools and tool_choice", ("none",)),
    Refusal("moderation", "call a classifier model separately", ()),
    Refusal("verbosity", "ask for the length in the prompt", ("medium",)),
    Refusal("chat_template", TEMPLATE_ADVICE, ()),
    Refusal("documents", "pass them as chat_template_kwargs.documents", ()),
    Refusal("task", "write the task's token in a prompt for /v1/completions", ()),
    Refusal("prompt_embeds input_ids", "send token ids as the prompt of /v1/completions", ()),
    Refusal("multi_modal_data", "send images as image_url parts of a chat", ()),
    Refusal("lora_path", "give the adapter's name as model, on a server with --enable-lora", ()),
    Refusal("use_beam_search", _NO_BEAMS),
    Refusal("length_penalty", _NO_BEAMS, (1,)),
    Refusal(
        "logits_processors custom_logit_processor custom_params vllm_xargs",
        "no plugins are run, so use logit_bias, allowed_token_ids, bad_words or structured output",
        (),
    ),
    Refusal("structural_tag", "use strict tools, or structured_outputs.grammar", ()),
    Refusal("guided_whitespace_pattern", "use structured_outputs.grammar", ()),
    Refusal("repetition_detection", "use repetition_penalty or max_tokens", ()),
    Refusal("stop_regex", "use stop", ()),
    Refusal("watermarking watermark", "output is never watermarked, so remove it", (False, {"enabled": False})),
    Refusal("extra_key", "use cache_salt", ()),
    Refusal("session_params", "send the whole conversation, which the prefix cache makes cheap", ()),
    Refusal(
        "kv_transfer_params ec_transfer_params bootstrap_host bootstrap_port bootstrap_room",
        "one worker runs both prefill and decode, so remove it",
        (),
    ),
    Refusal("logprob_token_ids", "ask for the most likely tokens' logprobs, or score a token with prompt_logprobs", ()),
    Refusal("return_prompt_text", "use return_token_ids and /detokenize"),
    Refusal("return_input_ids_in_sglext return_output_ids_in_sglext", "use return_token_ids"),
    Refusal("return_meta_info return_cached_tokens_details", "read usage"),
    Refusal("return_spec_tokens_details", "read the server's metrics"),
    Refusal("return_flat_raw_output_top_logprobs return_sampling_mask", "use logprobs"),
    Refusal("return_hidden_states", "use an embedding model"),
    Refusal("return_routed_experts", "experts' choices are not recorded, so remove it"),
    # Chat completions and text completions obey these.
    Refusal("prompt_logprobs", "use /v1/chat/completions", ()),
    Refusal("return_tokens_as_token_ids", "use /v1/chat/completions"),
    Refusal("include_reasoning", "use /v1/chat/completions", (True,)),
)


def check_other_fields(body: JsonFields, obeyed: Container[str] = ()) -> None:
    """Accept or refuse each field of these tables, except those that the route reads itself."""
    body.skip(*NO_EFFECT)
    for refusal in REFUSALS:
        given = {key: refusal.unless for key in refusal.keys.split() if key in body and key not in obeyed}
        body.reject_unsupported(given, refusal.advice)
