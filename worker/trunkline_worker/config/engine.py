"""How one model is loaded and run."""

from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from trunkline_protos.flags.fields import Scope, flag, validate_flags
from trunkline_protos.flags.values import OneOf, device_name, duration, integer, number, switch, token_count, utf8
from trunkline_protos.wire import MAX_LANGUAGE_MODELS
from trunkline_worker.config.image_flags import ImageFlags
from trunkline_worker.config.lora_flags import LoraFlags
from trunkline_worker.config.model_flags import HubOptions, ModelFlags
from trunkline_worker.config.offloading_flags import OffloadingFlags

RANK_BEAT_SECONDS = 0.5  # The interval between the heartbeats that a worker's ranks exchange.

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "fp16": "float16", "fp32": "float32", "bf16": "bfloat16"}


def _context_length(value: object) -> int | None:
    """vLLM's `auto` and -1 ask for what is the default here."""
    return None if value in ("auto", "-1") else token_count(1)(value)


class StartupError(Exception):
    """The worker cannot start, for a reason that the user can act on."""


@dataclass(frozen=True, kw_only=True)
class ProcessSlot:
    """One process's place among the workers and ranks of its machine. The supervisor sets it; no flag does."""

    rank: int = 0  # Its rank within its worker, under tensor or pipeline parallelism.
    num_local_ranks: int = 1  # How many of that worker's ranks are on this machine.
    index: int = 0  # Its index among this machine's processes, which are assigned to GPUs round-robin.
    num_processes: int = 1
    memory_bytes: int | None = None  # Its share of host memory, for weights and KV cache. None is all that is free.
    gpu_memory_left: float = 1  # The fraction of its share of a GPU that its one-shot models have left.


@dataclass(frozen=True)
class EngineConfig(ModelFlags, LoraFlags, OffloadingFlags, ImageFlags):
    """At start-up, None and "auto" are replaced by values that suit the model and the machine."""

    model: str
    cache_dir: Path
    _: KW_ONLY
    device: str = flag("auto", device_name, "auto, cpu, cuda or cuda:N; auto uses a GPU if there is one")
    kernels: str = flag(
        "auto",
        OneOf("auto", "numba", "torch"),
        "auto uses the Numba kernels, and torch where one is missing or fails on a GPU; numba refuses to start in that "
        "case; torch uses only torch",
        scope=Scope.LANGUAGE,
    )
    dtype: str = flag(
        "auto",
        OneOf(*_DTYPES, aliases=_DTYPE_ALIASES),
        "the data type of the weights; auto keeps the checkpoint's type",
    )
    quantization: str | None = flag(
        None,
        OneOf(
            "int8",
            "int4",
            "fp8",
            "awq",
            "gptq",
            "compressed-tensors",
            "fbgemm_fp8",
            "modelopt",
            "modelopt_fp4",
            "modelopt_mixed",
            "mxfp4",
            aliases={"awq_marlin": "awq", "gptq_marlin": "gptq", "gpt_oss_mxfp4": "mxfp4"},
        ),
        "int8, int4 and fp8 quantize the weights while loading; a quantized checkpoint is detected without this flag",
    )
    speculative: str | None = flag(
        None,
        utf8,
        "use speculative decoding, with draft tokens from n-gram lookup or from a smaller draft model",
        metavar="ngram|MODEL",
        default_help="off",
        scope=Scope.LANGUAGE,
    )
    batch_invariant: bool = flag(
        False,
        switch,
        "on a GPU, give bit-identical results however a request is batched, cached or speculated; a CPU always does",
        scope=Scope.LANGUAGE,
    )
    kv_cache_dtype: str = flag(
        "auto",
        OneOf(*_DTYPES, "int8", "fp8", aliases=_DTYPE_ALIASES | {"fp8_e4m3": "fp8"}),
        "the data type of the KV cache; auto uses a 16-bit type for 16-bit weights; on a CPU, float32 also keeps "
        "activations from being rounded, which is more exact and slower",
        scope=Scope.LANGUAGE,
    )
    kv_cache_tokens: int | None = flag(
        None,
        token_count(1),
        "the size of the KV cache in tokens",
        metavar="N",
        default_help="sized from the available memory",
        scope=Scope.LANGUAGE,
    )
    pooling_kv_cache_tokens: int | None = flag(
        None,
        token_count(1),
        "the size in tokens of the KV cache of each decoder that embeds, reranks or classifies",
        metavar="N",
        default_help="its longest text or 16,384, in at most an eighth of the memory",
        scope=Scope.ONE_SHOT,
    )
    disable_hybrid_kv_cache_manager: bool = flag(
        False, switch, "keep every KV cache page of sliding-window layers, also behind the window", scope=Scope.LANGUAGE
    )
    max_kv_cache_tokens: int | None = None  # An upper limit on a KV cache that is sized from the available memory.
    max_model_len: int | None = flag(
        None,
        _context_length,
        "the maximum context length, counting prompt and output tokens; 32k is 32,000 and 32K is 32,768",
        metavar="N",
        default_help="the model's limit (with LongRoPE, its original one), or the KV cache's size if that is smaller",
        scope=Scope.LANGUAGE,
    )
    max_num_seqs: int | None = flag(
        None,
        integer(1, 16384),
        "the maximum number of sequences in a batch",
        metavar="N",
        default_help="64 on a CPU, 256 on a GPU, or fewer if their recurrent states need too much memory",
        scope=Scope.LANGUAGE,
    )
    max_num_batched_tokens: int | None = flag(
        None,
        token_count(1, 2**20),
        "the maximum number of prefill and decode tokens in one step",
        metavar="N",
        default_help="512 on a CPU, 2048 on a GPU",
        scope=Scope.LANGUAGE,
    )
    itl_p95: float | None = flag(  # In seconds.
        None,
        duration,
        "limit prefill tokens per step to keep P95 inter-token latency under TIME, such as 100ms",
        metavar="TIME",
        default_help="no target",
        scope=Scope.LANGUAGE,
    )
    max_stream_delay_ms: int | None = flag(
        None,
        integer(0, 1000),
        "send the tokens of quick decode steps together, at least every N ms; 0 sends each step's tokens at once",
        metavar="N",
        default_help="25 on a CPU, 0 on a GPU or with --itl-p95",
        scope=Scope.LANGUAGE,
    )
    tensor_parallel_size: int = flag(
        1, integer(1, 256), "split each layer across N processes, with one GPU each", metavar="N", scope=Scope.LANGUAGE
    )
    pipeline_parallel_size: int = flag(
        1, integer(1, 256), "split the layers into N stages, with one GPU each", metavar="N", scope=Scope.LANGUAGE
    )
    threads: int | None = flag(
        None,
        integer(1, 1024),
        "the number of CPU threads for each worker or rank",
        metavar="N",
        default_help="an equal share of the CPU quota",
    )
    gpu_memory_utilization: float = flag(
        0.9,
        number(0.01, 1),
        "the fraction of each GPU's memory to use; workers that share a GPU divide it between them",
        metavar="FRACTION",
    )
    max_loaded_models: int | None = flag(
        None,
        integer(1, MAX_LANGUAGE_MODELS),
        "offer all the language models from each worker, but keep only N of them in memory, each in 1/N of it; the "
        "others sleep until a request wakes them",
        metavar="N",
        default_help="one language model for each worker, always loaded",
        scope=Scope.LANGUAGE,
    )
    slot: ProcessSlot = field(default_factory=ProcessSlot)
    gpu_cache_bytes: int | None = None  # Replaces the measured room for a KV cache, so that a wake gets the same.
    is_wake: bool = False  # The model has been loaded before, so its progress and description are not logged again.
    is_draft: bool = False  # The model drafts tokens for another.
    measures_peaks: bool = False  # Find a CPU's peak bandwidth and FLOP/s for the metrics. A first start measures them.

    def __post_init__(self) -> None:
        validate_flags(self, StartupError)
        if self.num_ranks > 1 and self.max_loaded_models:
            name = "tensor" if self.tensor_parallel_size > 1 else "pipeline"
            raise StartupError(f"--max-loaded-models does not work with --{name}-parallel-size above 1")
        self.check_lora(StartupError)
        self.check_offloading(self.enable_prefix_caching, StartupError)
        if self.num_ranks > 1 and self.speculative not in (None, "ngram"):
            raise StartupError(
                "a draft model does not work with tensor or pipeline parallelism; --speculative ngram does"
            )

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def hub(self) -> HubOptions:
        return HubOptions(self.revision[-1] if self.revision else None, self.download_dir)

    def with_memory(self, memory_bytes: int) -> "EngineConfig":
        """The same config with a smaller share of host memory, after another model has taken some."""
        return replace(self, slot=replace(self.slot, memory_bytes=memory_bytes))
