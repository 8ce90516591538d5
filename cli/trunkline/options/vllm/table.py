"""The flags of `vllm serve` 0.32, and some older ones, that have no counterpart here.

In the lists of names, `name` is a switch, `name=` takes one value, and `name=*` takes several.
"""

from dataclasses import dataclass

from trunkline.options.given import Takes


@dataclass(frozen=True)
class Rule:
    takes: Takes
    is_refused: bool
    text: str  # Why the flag has no effect, or what to use instead of it.
    harmless: tuple[str, ...] = ()  # Values with which a refused flag asks for what happens anyway.


def _rules(names: str, is_refused: bool, text: str, harmless: tuple[str, ...] = ()) -> dict[str, Rule]:
    endings = {"": Takes.NONE, "=": Takes.ONE, "=*": Takes.SEVERAL}
    parts = (word.partition("=") for word in names.split())
    return {name: Rule(endings[equals + star], is_refused, text, harmless) for name, equals, star in parts}


def _no_effect(reason: str, names: str) -> dict[str, Rule]:
    return _rules(names, False, reason)


def _refused(names: str, advice: str, unless: str = "") -> dict[str, Rule]:
    return _rules(names, True, advice, tuple(unless.split()))


_NO_EFFECT = (
    _no_effect("no code from a model is ever run", "trust-remote-code code-revision="),
    _no_effect("prefill is always chunked", "enable-chunked-prefill"),
    _no_effect("tool calls and reasoning are always parsed", "enable-auto-tool-choice enable-reasoning"),
    _no_effect("usage always counts cached tokens", "enable-prompt-tokens-details"),
    _no_effect("a request sets its own seed", "seed="),
    _no_effect("grammars always use llguidance", "guided-decoding-backend="),
    _no_effect("a model's files decide its task", "task= runner="),
    _no_effect("a request cannot bring its own template", "trust-request-chat-template"),
    _no_effect(
        "only the Hugging Face config.json, tokenizer.json and safetensors are read",
        """tokenizer-mode= config-format= safetensors-load-strategy= safetensors-prefetch-num-threads=
        safetensors-prefetch-block-size= model-loader-extra-config= ignore-patterns=* use-tqdm-on-load
        pt-load-map-location= max-parallel-loading-workers= allow-deprecated-quantization""",
    ),
    _no_effect("a request that names a local file is refused", "allowed-local-media-path="),
    _no_effect("a request with embeddings in place of an image is refused", "enable-mm-embeds"),
    _no_effect(
        "Trunkline has one way to read and compute images",
        """mm-processor-cache-type= mm-hasher-algorithm=
        mm-shm-cache-max-object-size-mb= mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin= mm-tensor-ipc=
        interleave-mm-strings skip-mm-profiling video-pruning-rate= video-pruning-method= mm-processor-device=
        mm-ipc-gpu-memory-gb= mm-device-do-normalize disable-chunked-mm-input disable-mm-preprocessor-cache
        trust-request-mm-kwargs""",
    ),
    _no_effect(
        "Trunkline chooses its own kernels and CUDA graphs",
        """enforce-eager compilation-config= optimization-level= performance-mode= cudagraph-capture-sizes=*
        cuda-graph-sizes=* max-cudagraph-capture-size= max-seq-len-to-capture= attention-backend= attention-config=
        kernel-config= ir-op-priority= enable-flashinfer-autotune moe-backend= linear-backend= disable-cascade-attn
        sparse-indexer-topk-backend= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= mamba-backend=
        mamba-ssu-algorithm= use-fp64-gumbel enable-cumem-allocator additional-config= model-impl=
        enable-flash-late-interaction""",
    ),
    _no_effect(
        "Trunkline has its own scheduler",
        """async-scheduling num-scheduler-steps= max-num-scheduled-tokens= long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills= watermark=
        scheduler-reserve-full-isl prefill-schedule-interval= stream-interval= preemption-mode=""",
    ),
    _no_effect("--kv-offloading-size and --kv-offloading-dir do all offloading", "swap-space= kv-offloading-backend="),
    _no_effect(
        "the KV cache has 16-token pages, and sizes its own recurrent states",
        """block-size= prefix-caching-hash-algo=
        prefix-cache-retention-interval= prefix-match-unit= kv-sharing-fast-prefill swa-bounded-replay
        use-v2-block-manager mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode=
        enable-mamba-shared-prefix-checkpoint enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds=
        replayssm-buffer-len= use-replayssm""",
    ),
    _no_effect(
        "a model and its experts are split only by tensor and pipeline parallelism",
        """enable-expert-parallel enable-ep-weight-filter all2all-backend= enable-eplb eplb-config= enable-hc-sp
        expert-placement-strategy= enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold=
        decode-context-parallel-size= prefill-context-parallel-size= dcp-comm-backend= dcp-q-replicate
        dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= enable-batch-sharded-sampling""",
    ),
    _no_effect(
        "Trunkline starts and connects its own processes",
        """distributed-executor-backend= distributed-timeout-seconds= cpu-distributed-timeout-seconds= numa-bind
        numa-bind-nodes=* numa-bind-cpus=* disable-custom-all-reduce enable-shm-tensor-arena ray-workers-use-nsight
        data-parallel-backend= data-parallel-rpc-port= data-parallel-supervisor-port= dp-sync-interval=
        disable-nccl-for-dp-synchronization dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-supervisor-probe-failure-threshold= enable-fault-tolerance fault-tolerance-config=
        renderer-num-workers= disable-frontend-multiprocessing fail-on-environ-validation""",
    ),
    _no_effect(
        "metrics are always on, and --log-format json logs every request",
        """disable-log-stats disable-log-requests enable-log-requests enable-log-outputs enable-log-deltas max-log-len=
        log-level= log-config-file= logging-config= log-error-stack uvicorn-log-level= disable-uvicorn-access-log
        disable-access-log-for-endpoints= aggregate-engine-logging enable-logging-iteration-details kv-cache-metrics
        kv-cache-metrics-sample= cudagraph-metrics enable-mfu-metrics enable-per-request-metrics
        per-request-spec-decode-metrics= show-hidden-metrics-for-version= custom-histogram-buckets=
        collect-detailed-traces=* enable-layerwise-nvtx-tracing profiler-config= jit-monitor-mode= jit-monitor-verbose
        enable-server-load-tracking""",
    ),
    _no_effect(
        "the HTTP routes and replies have no such setting",
        """enable-request-id-headers disable-fastapi-docs enable-offline-docs enable-tokenizer-info-endpoint
        sse-keep-alive-interval= fingerprint-mode= fingerprint-value= cohere-is-reasoning-model cohere-format=""",
    ),
    _no_effect("the HTTP port has its own limits on headers", "h11-max-incomplete-event-size= h11-max-header-count="),
    _no_effect(
        "Trunkline chooses its own LoRA kernels, and refuses an adapter that it cannot apply in full",
        """fully-sharded-loras specialize-active-lora enable-tower-connector-lora enable-mixed-moe-lora-format
        enable-moe-shared-loras max-lora-cls-labels= lora-extra-vocab-size= enable-lora-bias""",
    ),
    _no_effect(
        "with --max-loaded-models, a sleep frees all of a model's memory and needs no tuning",
        "sleep-mode-offload-cudagraph sleep-preserve-parameter-names=* enable-nccl-comm-suspend",
    ),
    _no_effect(
        "they tune a feature that is off",
        """lora-dtype= lora-target-modules=* long-lora-scaling-factors=*
        offload-backend= cpu-offload-params=* offload-num-in-group= offload-prefetch-step= offload-params=*
        elastic-ep-max-dp-size=""",
    ),
)

_FLEET = "run `trunkline worker` on each machine, behind `trunkline router`"
_REFUSED = (
    _refused("api-key=*", "other users can read a command line, so set VLLM_API_KEY or use --api-keys-file"),
    _refused("hf-token=*", "other users can read a command line, so set HF_TOKEN"),
    _refused("ssl-ca-certs= ssl-cert-reqs=", "client certificates are not checked; use --api-keys-file", unless="0"),
    _refused("ssl-ciphers= enable-ssl-refresh", "end TLS in a proxy, or use only --tls-cert and --tls-key"),
    _refused("uds=", "use --host and --port"),
    _refused("root-path=", "have the proxy remove the prefix", unless="/"),
    _refused("middleware=", "put it in a proxy, or use --api-keys-file for authentication"),
    _refused("grpc", "Trunkline's own gRPC API is always served, on --grpc-port"),
    _refused("otlp-traces-endpoint=", "set OTEL_EXPORTER_OTLP_ENDPOINT"),
    _refused("device-ids=", "set CUDA_VISIBLE_DEVICES, or use --device cuda:N"),
    _refused(
        "tokenizer= tokenizer-revision= hf-config-path=",
        "all files come from MODEL at --revision; put the ones that you want in one folder, and serve that",
    ),
    _refused(
        "load-format=",
        "serve a folder or Hugging Face id with safetensors weights",
        unless="auto hf mistral safetensors fastsafetensors instanttensor runai_streamer",
    ),
    _refused("quantization-config=", "use --quantization int8, int4 or fp8, or serve a quantized checkpoint"),
    _refused("kv-cache-dtype-skip-layers=* calculate-kv-scales", "use --kv-cache-dtype alone, for every layer"),
    _refused("kv-cache-memory-bytes= num-gpu-blocks-override=", "give the KV cache's size with --kv-cache-tokens"),
    _refused(
        "cpu-offload-gb= offload-group-size=",
        "weights stay on the device; use --quantization or --tensor-parallel-size to make them fit",
        unless="0",
    ),
    _refused("max-num-active-seqs=", "use --max-num-seqs"),
    _refused("max-num-queued-reqs=", "use --max-queued-tokens or --max-queue-seconds"),
    _refused("disable-sliding-window", "set --max-model-len to the window's size"),
    _refused("default-mm-loras=", "an adapter is never chosen by a request's media; name it as the request's model"),
    _refused(
        "convert= pooler-config= override-pooler-config=",
        "save the model with sentence-transformers, whose files give its pooling, and serve that folder",
        unless="auto none",
    ),
    _refused("tool-parser-plugin=", "plugins are not run; use a built-in --tool-call-parser, or let it be detected"),
    _refused(
        "reasoning-parser-plugin= reasoning-config=",
        "use a built-in --reasoning-parser, or let it be detected",
    ),
    _refused("logits-processors=*", "plugins are not run; use logit_bias or structured output in requests"),
    _refused(
        "worker-cls= worker-extension-cls= scheduler-cls= io-processor-plugin= model-class-overrides=",
        "plugins are not run; remove it to use the built-in code",
        unless="auto",
    ),
    _refused("tool-server=", "have the client run its tools"),
    _refused("tool-strict-level=", "set strict on the request's tools", unless="auto"),
    _refused("exclude-tools-when-tool-choice-none", "leave the tools out of such requests"),
    _refused("response-role=", "replies are the assistant's; rename the role in the client", unless="assistant"),
    _refused(
        "anthropic-disabled-thinking-effort=",
        "set reasoning_effort with --default-chat-template-kwargs",
        unless="auto",
    ),
    _refused("enable-force-include-usage", "set stream_options.include_usage in requests"),
    _refused("return-tokens-as-token-ids", "set return_tokens_as_token_ids in requests"),
    _refused("skip-tokenizer-init tokens-only enable-prompt-embeds", "remove it, and send prompts as token ids"),
    _refused("logprobs-mode=", "logprobs are the model's raw ones; use raw_logprobs", unless="raw_logprobs"),
    _refused("max-logprobs=", "a request gets up to 20; use 20 or fewer", unless=" ".join(map(str, range(21)))),
    # `trunkline worker` has these flags itself.
    _refused("nnodes=", _FLEET, unless="1"),
    _refused("node-rank= master-addr= master-port=", _FLEET, unless="0"),
    _refused(
        """headless data-parallel-rank= data-parallel-start-rank= data-parallel-size-local= data-parallel-address=
        data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep""",
        f"use --workers on one machine, or {_FLEET}",
    ),
    _refused(
        "kv-transfer-config= kv-events-config= enable-scale-out",
        "use --kv-offloading-size or --kv-offloading-dir to offload or share the KV cache; each worker prefills and "
        "decodes by itself, and `trunkline router` sends a request where its prefix is cached",
    ),
    _refused("enable-sleep-mode", "give all the models and --max-loaded-models N; a request then wakes its model"),
    _refused("weight-transfer-config=", "stop the worker, or start another with the new weights"),
    _refused(
        """mm-encoder-only ec-transfer-config= ec-manager-config= diffusion-config= engram-config= watermark-config=
        aux-output-config= enable-return-routed-experts return-sampling-mask enable-trace-replay omni""",
        "Trunkline has no such feature; remove it, or keep vLLM for this model",
    ),
)

RULES = {name: rule for group in (*_NO_EFFECT, *_REFUSED) for name, rule in group.items()}
# These take the place of the rules above under --enable-lora, where the flags would change the answers.
LORA_RULES = (
    _refused("lora-dtype=", "--dtype decides the type of the adapters too", unless="auto")
    | _refused("lora-target-modules=*", "an adapter is always applied to all of its modules")
    | _refused("long-lora-scaling-factors=*", "set the base model's RoPE scaling with --hf-overrides")
)
