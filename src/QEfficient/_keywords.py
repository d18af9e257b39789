"""Upstream's keywords that Qiln lacks: some only tune, and some would change the answer."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from QEfficient._errors import NotOfferedError, UnknownKeywordError
from qiln.progress import notice
from qiln.wording import suggestion

P = ParamSpec("P")
R = TypeVar("R")

# These tune upstream's exporter, its graph or the runtime. The vendor's compiler has no such flags.
TUNING = frozenset({
    "blocking_mode", "ccl_enabled", "comp_ctx_lengths_decode", "comp_ctx_lengths_prefill",
    "data_path_timeout_ms", "dynamo", "enable_blocking", "enable_chunking", "head_block_size",
    "iteration", "kv_offload", "layerwise", "layerwise_window_size", "max_seq_len_cached",
    "max_top_k_ids", "mla_absorption", "moe_prefill_packed_chunk_size", "num_batch_blocks",
    "num_kv_blocks", "num_q_blocks", "offload_pt_weights", "replicate_kv_heads", "retain_full_kv",
    "skip_kv", "use_onnx_subfunctions",
})  # fmt: skip

SAMPLER_KEYWORDS = "include_sampler", "return_pdfs", "include_guided_decoding", "sampling_params"
_ON_DEVICE = "only QEFFAutoModelForCausalLM has a sampler, which its qaic_config asks for"
_ONE_PROGRAM = "only QEFFAutoModelForCausalLM compiles for one stage"
LACKING = {
    **dict.fromkeys(SAMPLER_KEYWORDS, _ON_DEVICE),
    "prefill_only": _ONE_PROGRAM,
    "decode_only": _ONE_PROGRAM,
    "kv_cache_batch_size": "the cache has one slot for each row of the batch",
    "kv_cache_prefix": "the caches are always named past_key.N and past_value.N",
    "specializations": "shapes follow from the sizes that compile is given",
    "enable_proxy": "the model's own layers always run",
    "export_embedding": "the graph always takes token ids",
    "qnn_config": "the QNN compiler is not supported",
    "stopping_criteria": "generation ends at a stop token or at its length",
}


def is_on(value: Any) -> bool:
    return value is not None and value is not False


def sift(keywords: Mapping[str, Any], *also_idle: str) -> dict[str, Any]:
    """Refuses those that Qiln lacks, passes over those that only tune, and returns the rest."""
    for name, reason in LACKING.items():
        if is_on(keywords.get(name)):
            raise NotOfferedError(f"{name} is refused: {reason}; leave it out")
    idle = [name for name in keywords if name in TUNING or name in also_idle]
    if asked := [name for name in idle if is_on(keywords[name])]:
        notice(f"no effect in Qiln, and none on the answer: {', '.join(asked)}")
    return {k: v for k, v in keywords.items() if k not in idle and k not in LACKING}


def sift_all(call: str, keywords: Mapping[str, Any], *also_idle: str) -> None:
    """For a call that has no use for the rest."""
    for name in sift(keywords, *also_idle):
        hint = suggestion(name, [*TUNING, *also_idle]) or "; leave it out"
        raise UnknownKeywordError(f"{call} does not take {name}{hint}")


def asks_for_target(qaic_config: Mapping[str, Any] | None) -> bool:
    """Whether the model is to be the target of speculation."""
    settings = dict(qaic_config or {})
    kind = settings.pop("speculative_model_type", None)
    if kind == "turbo":
        raise NotOfferedError(
            "speculative_model_type='turbo' is refused: projection heads are not offered; "
            "use 'target', with a draft model or prompt lookup"
        )
    if kind not in (None, "target"):
        raise UnknownKeywordError(f"speculative_model_type must be 'target', not {kind!r}")
    sift_all("qaic_config", settings, "pretrained_model_name_or_path")
    return kind is not None


def also_named(**aliases: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Lets a function take keywords under the names that other upstream versions gave them."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            for alias in aliases.keys() & kwargs.keys():
                if aliases[alias] in kwargs:
                    raise UnknownKeywordError(f"{alias} means {aliases[alias]}; give only one")
                kwargs[aliases[alias]] = kwargs.pop(alias)
            return function(*args, **kwargs)

        return call

    return decorate
