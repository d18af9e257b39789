"""The text model of a blob. A file of llama.cpp's passes through unchanged."""

from collections.abc import Callable
from dataclasses import dataclass

from qiln.checkpoint.changes import less_one
from qiln.checkpoint.gguf.container import Container
from qiln.checkpoint.gguf.ollama.blob import Blob, renamed, taken
from qiln.checkpoint.gguf.ollama.towers import Towers, take_towers
from qiln.checkpoint.gguf.ollama.vocabulary import restate_vocabulary
from qiln.checkpoint.gguf.qwen3_5 import QWEN35_NAMES
from qiln.errors import UnsupportedError
from qiln.progress import notice
from qiln.tensor import Tensor

_ARCHITECTURES = {
    "glm4moelite": "deepseek2",
    "gptoss": "gpt-oss",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
}
_LAYERS_OF_STRETCHED_GEMMA3 = (34, 48, 62)  # 4B, 12B and 27B
_QWEN3_VL_SECTIONS = [24, 20, 20]


@dataclass(frozen=True)
class Restated:
    container: Container
    draft_head: dict[str, Tensor]  # under the checkpoint's names already
    towers: Towers | None


def restated(container: Container) -> Restated:
    blob = Blob(container)
    if blob.architecture == "gemma3":  # its towers tell who converted it
        _gemma3(blob)
    towers, head = take_towers(blob), _take_draft_head(blob)
    _rope(blob)
    blob.drop("norm_top_k_prob", True)
    blob.drop("attention.head_dim", blob.settings.get("attention.key_length"))
    _FAMILIES.get(blob.architecture, lambda blob: None)(blob)
    restate_vocabulary(blob)
    blob.architecture = _ARCHITECTURES.get(blob.architecture, blob.architecture)
    return Restated(blob.container(), head, towers)


def _rope(blob: Blob) -> None:
    """It writes a zero or an empty text for a setting that the config lacked."""
    for key in ("factor", "beta_fast", "beta_slow", "yarn_beta_fast", "yarn_beta_slow"):
        blob.drop(f"rope.scaling.{key}", 0)
    blob.drop("rope.scaling.original_context_length", 0)
    blob.drop("rope.scaling.type", "", "default")
    for old in ("beta_fast", "beta_slow"):
        blob.move(f"rope.scaling.{old}", f"rope.scaling.yarn_{old}")
    blob.move("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor")
    if blob.settings.get("rope.scaling.mscale") == 1:
        blob.drop("rope.scaling.mscale")
        blob.move("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier")
    blob.move("rope.scaling_beta", "attention.temperature_scale")
    for old in ("rope.mrope_section", "mrope_sections"):
        blob.move(old, "rope.dimension_sections")
    blob.drop("rope.mrope_interleaved", True)


def _gemma3(blob: Blob) -> None:
    settings, epsilon = blob.settings, "attention.layer_norm_rms_epsilon"
    if "dense.0.weight" in blob.tensors:
        blob.architecture = "gemma-embedding"
        blob.rename({"dense.0": "dense_2", "dense.1": "dense_3", "norm": "output_norm"})
        blob.drop("attention.causal")
    own = any(key.startswith(("rope.local.", "rope.global.", "vision.", "mm.")) for key in settings)
    if epsilon in settings and not own:
        return
    settings.setdefault(epsilon, 1e-6)
    blob.move("rope.global.freq_base", "rope.freq_base")
    blob.move("rope.local.freq_base", "rope.freq_base_swa")
    settings.setdefault("rope.freq_base", 1e6)
    window, context = settings.get("attention.sliding_window"), settings.get("context_length")
    if type(window) is not int or type(context) is not int or window >= context:
        return  # a derivative whose layers all see everything, and whose settings are right
    blob.drop("final_logit_softcapping", 30)  # Gemma 2's default, which the first blobs were given
    # The converter leaves out linear scaling, which every model with a long context has.
    stretched = context >= 131072 or settings.get("block_count") in _LAYERS_OF_STRETCHED_GEMMA3
    if stretched and "rope.scaling.factor" not in settings:
        settings["rope.scaling.type"], settings["rope.scaling.factor"] = "linear", 8.0


def _gemma4(blob: Blob) -> None:
    blob.rename({"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})


def _glm4_moe_lite(blob: Blob) -> None:
    """The heads' true sizes and the latent's have each other's keys."""
    for part in ("key", "value"):
        blob.drop(f"attention.{part}_length_mla")
        blob.move(f"attention.{part}_length", f"attention.{part}_length_mla")


def _gpt_oss(blob: Blob) -> None:
    if blob.shape(
        "ffn_gate_up_exps.weight"
    ):  # its rows alternate, where other families have halves
        raise UnsupportedError(f"{blob.path} is gpt-oss as Ollama first stored it; pull it again")
    blob.rename(
        {
            "attn_out": "attn_output",
            "attn_sinks$": "attn_sinks.weight",
            "ffn_norm": "post_attention_norm",
        }
    )
    _expert_width(blob)
    blob.settings.setdefault("rope.scaling.type", "yarn")
    blob.settings.setdefault("rope.scaling.original_context_length", 4096)


def _expert_width(blob: Blob) -> None:
    if shape := blob.shape("ffn_down_exps.weight"):
        blob.settings.setdefault("expert_feed_forward_length", shape[-1])


def _qwen3_vl(blob: Blob) -> None:
    _expert_width(blob)
    blob.settings.setdefault("rope.dimension_sections", _QWEN3_VL_SECTIONS)


def _qwen_hybrid(blob: Blob) -> None:
    if blob.shape(".ssm_ba.weight"):  # Qwen3-Next, which later converters name as Qwen 3.5
        blob.architecture = "qwen3next"
    blob.rename({"ssm_dt$": "ssm_dt.bias"})
    blob.drop("ssm.v_head_reordered", blob.architecture != "qwen3next")
    if isinstance(heads := blob.settings.get("attention.head_count_kv"), list) and 0 in heads:
        blob.settings.setdefault("attention.recurrent_layers", [not count for count in heads])


def _lfm2(blob: Blob) -> None:
    """Some blobs state the MLP's width before the config's own adjustment of it."""
    if shape := blob.shape("blk.0.ffn_gate.weight"):
        blob.settings["feed_forward_length"] = shape[0]
    blob.drop("expert_weights_scale", 1)


def _nemotron_h(blob: Blob) -> None:
    blob.rename({"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"})
    if shape := blob.shape("ffn_latent_down.weight"):
        blob.settings.setdefault("moe_latent_size", shape[0])
    if blob.architecture == "nemotron_h_omni":
        blob.architecture = "nemotron_h_moe"


def _take_draft_head(blob: Blob) -> dict[str, Tensor]:
    head = {f"mtp.{name}": tensor for name, tensor in taken(blob.tensors, "mtp.").items()}
    if head and blob.architecture not in ("qwen35", "qwen35moe"):
        notice(f"passing over {len(head)} tensors of layers that only draft tokens")
        return {}
    if _has_raised_gains(head, blob):
        for name in [name for name in head if name.endswith("_norm.weight")]:
            head[name] = less_one(head[name])
    stacks = {f"ffn_{x}_exps.weight": f"mlp.experts.{x}_proj" for x in ("gate_up", "down")}
    return renamed(head, stacks | QWEN35_NAMES)


def _has_raised_gains(head: dict[str, Tensor], blob: Blob) -> bool:
    """Some converters add 1 to a head's gains, as all do to the model's. No setting says which."""
    own = head.get("mtp.layers.0.attn_norm.weight")
    others = [t for name, t in blob.tensors.items() if name.endswith(".attn_norm.weight")]
    if own is None or not others:
        return False
    usual = sum(float(each.as_float32().mean()) for each in others) / len(others)
    return float(own.as_float32().mean()) > usual - 0.5


_FAMILIES: dict[str, Callable[[Blob], None]] = {
    "gemma4": _gemma4,
    "glm4moelite": _glm4_moe_lite,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "nemotron_h_moe": _nemotron_h,
    "nemotron_h_omni": _nemotron_h,
    "qwen35": _qwen_hybrid,
    "qwen35moe": _qwen_hybrid,
    "qwen3moe": _expert_width,
    "qwen3next": _qwen_hybrid,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl,
}
