"""The settings and names that most architectures share."""

from collections.abc import Iterable
from math import log

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.changes import less_one, mapped
from qiln.checkpoint.gguf.conversion import Config, Conversion

HEADS = "attention.head_count"
KV_HEADS = "attention.head_count_kv"
WINDOW = "attention.sliding_window"
WINDOW_PATTERN = "attention.sliding_window_pattern"
RMS_EPS = "attention.layer_norm_rms_epsilon"
LAYER_EPS = "attention.layer_norm_epsilon"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"

LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
SANDWICH_NAMES = {
    **LLAMA_NAMES,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
LAYERS = "model.layers"
SOFTMAX, SIGMOID = 1, 2  # as `expert_gating_func`

as_logarithm = mapped(lambda decay: np.log(-decay))  # the converter stores -exp(A_log)


def sizes(file: Conversion, family: str) -> Config:
    file.ignore("vocab_size", "tensor_data_layout")
    return {
        "model_type": family,
        "vocab_size": file.shape("token_embd")[0],
        "hidden_size": file.size("embedding_length"),
        "num_hidden_layers": file.layers,
        "num_attention_heads": file.size(HEADS),
        "max_position_embeddings": file.size("context_length"),
        "tie_word_embeddings": not file.has("output"),
    }


def head_dim(file: Conversion) -> int:
    size = file.size("attention.key_length", file.size("embedding_length") // file.size(HEADS))
    file.require("attention.value_length", size)
    return size


def kv_heads(file: Conversion) -> int:
    return file.size(KV_HEADS, file.size(HEADS))


def grouped(file: Conversion, family: str) -> Config:
    """Grouped-query attention and RMS norms."""
    return {
        **sizes(file, family),
        "num_key_value_heads": kv_heads(file),
        "head_dim": head_dim(file),
        "rms_norm_eps": file.get(RMS_EPS, float),
    }


def llama_like(file: Conversion, family: str) -> Config:
    split_qkv(file)
    return {
        **grouped(file, family),
        "intermediate_size": file.size("feed_forward_length"),
        "attention_bias": file.has("attn_output.bias"),
        "rope_parameters": rope(file),
    }


def experts(file: Conversion) -> Config:
    for key in ("expert_group_count", "expert_group_used_count"):
        file.require(key, 0, 1)
    return {
        "num_local_experts": file.size("expert_count"),
        "num_experts_per_tok": file.size("expert_used_count"),
    }


def layer_types(flags: Iterable[object], kind: str = "sliding_attention") -> list[str]:
    return [kind if flag else "full_attention" for flag in flags]


def rope(file: Conversion, theta: float = 1e4, size: int = 0) -> Config:
    """As `rope_parameters`. `size` is that of a head, if the file's key length is not."""
    settings: Config = {
        "rope_type": "default",
        "rope_theta": file.get("rope.freq_base", float, theta),
    }
    size = size or head_dim(file)
    if (columns := file.size("rope.dimension_count", size)) != size:
        settings["partial_rotary_factor"] = share_of(size, columns)
    file.ignore(ORIGINAL_CONTEXT, "rope.scaling.finetuned")
    kind = file.get("rope.scaling.type", str, "linear")
    factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 0.0))
    scale = file.get("rope.scaling.attn_factor", float, 1.0)
    if file.has("rope_factors_long"):
        factors = {f"{k}_factor": file.factors(f"rope_factors_{k}") for k in ("short", "long")}
        original = {"original_max_position_embeddings": file.size(ORIGINAL_CONTEXT)}
        return {
            **settings,
            "rope_type": "longrope",
            "attention_factor": scale,
            **factors,
            **original,
        }
    file.require("rope.scaling.type", "none", "linear", "yarn")
    scaled = kind != "none" and factor not in (0, 1)
    if file.has("rope_freqs") and not scaled:  # Llama 3's scaling
        divisors = file.factors("rope_freqs")
    elif kind == "yarn":
        return {**settings, "rope_type": kind, **_yarn(file, factor or 1.0, scale)}
    elif scale != 1:
        divisors = [factor if scaled else 1.0] * min(columns // 2, 1024)
    else:
        return {**settings, "rope_type": "linear", "factor": factor} if scaled else settings
    # LongRoPE can express a divisor for each frequency, and a scale.
    factors = dict.fromkeys(("short_factor", "long_factor"), divisors)
    return {**settings, "rope_type": "longrope", "attention_factor": scale, **factors}


def rope_by_layer_type(file: Conversion, full: Config, sliding_theta: float = 1e4) -> Config:
    theta = file.get("rope.freq_base_swa", float, sliding_theta)
    sliding = {"rope_type": "default", "rope_theta": theta}
    return {"full_attention": full, "sliding_attention": sliding}


def proportional_rope(file: Conversion) -> Config:
    """The converter stops a frequency by giving it an enormous divisor."""
    factors = file.factors("rope_freqs")
    turning = factors.count(1.0)
    if len(factors) != head_dim(file) // 2 or not all(f > 1e20 for f in factors[turning:]):
        file.reject("its rope_freqs are not those of proportional RoPE")
    plain = rope(file)
    if plain["rope_type"] != "default":
        file.refuse("rope.scaling.factor")
    share = share_of(head_dim(file), 2 * turning)
    return {**plain, "rope_type": "proportional", "partial_rotary_factor": share}


def share_of(size: int, columns: int) -> float:
    """A share that gives these columns again when its product is rounded down."""
    return columns / size if int(size * (columns / size)) == columns else (columns + 0.5) / size


def _yarn(file: Conversion, factor: float, scale: float) -> Config:
    """`scale` multiplies the one that YaRN itself puts on cosines and sines."""
    file.require("rope.scaling.yarn_ext_factor", 1.0)
    original = file.size(ORIGINAL_CONTEXT, file.size("context_length"))
    settings: Config = {"factor": factor, "original_max_position_embeddings": original}
    for name, key, kind in (
        ("beta_fast", "beta_fast", float),
        ("beta_slow", "beta_slow", float),
        ("attention_factor", "attn_factor", float),
        ("mscale_all_dim", "log_multiplier", float),
        ("truncate", "truncate", bool),
    ):
        if file.states(f"rope.scaling.yarn_{key}"):
            settings[name] = file.get(f"rope.scaling.yarn_{key}", kind)
    if scale != 1:
        growth = 0.1 * log(max(factor, 1))
        own = (1 + growth) / (1 + growth * max(settings.get("mscale_all_dim", 0), 0))
        settings["attention_factor"] = scale * settings.get("attention_factor", own)
    return {**settings, "mscale": 1.0} if settings.get("mscale_all_dim") else settings


def split_qkv(file: Conversion) -> None:
    """The converter fuses them on request."""
    q, kv = (heads * head_dim(file) for heads in (file.size(HEADS), kv_heads(file)))
    file.split("attn_qkv", {"attn_q": q, "attn_k": kv, "attn_v": kv})


def unpermute_qk(file: Conversion) -> None:
    """The converter puts the two columns of each RoPE pair side by side."""
    half = head_dim(file) // 2

    def order(rows: int) -> NDArray[np.int64]:
        return np.arange(rows).reshape(-1, half, 2).swapaxes(1, 2)

    file.reorder("attn_q", order)
    file.reorder("attn_k", order)


def lower_norm_gains(file: Conversion, *, but: str = "") -> None:
    """These families add 1 to each gain as they run, and the converter has added it already."""
    for name, tensor in file.tensors.items():
        if name.endswith("norm.weight") and not name.endswith(f".{but}.weight"):
            file.tensors[name] = less_one(tensor)
