"""Muse Glimmer."""

import numpy as np

from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.conversion import Config, Conversion


def muse_glimmer(file: Conversion) -> Config:
    slides = file.pattern(common.WINDOW_PATTERN, 4)
    config = {
        **common.llama_like(file, "muse_glimmer_text"),
        "layer_types": common.layer_types(slides),
        "layer_rope_theta": list(map(int, slides)),
        "sliding_window": file.size(common.WINDOW),
        "final_logit_softcapping": file.get("final_logit_softcapping", float),
        "output_multiplier": file.get("logit_scale", float),
        "qk_scale_factor": _one_gain(file, "attn_q_norm") * _one_gain(file, "attn_k_norm"),
    }
    common.unpermute_qk(file)
    file.rename(common.LAYERS, {"output_norm": "model.norm"})  # its gain is stored as it is
    common.lower_norm_gains(file)
    file.rename(common.LAYERS, {**common.SANDWICH_NAMES, "attn_gate": "self_attn.gate_proj"})
    return {"model_type": "muse_glimmer", "text_config": config}


def _one_gain(file: Conversion, norm: str) -> float:
    """These norms have no gains. The converter fills some in, to scale the queries."""
    taken = (file.take(f"blk.{index}.{norm}.weight") for index in range(file.layers))
    gains = np.unique(np.concatenate([each.as_float32().ravel() for each in taken]))
    if len(gains) != 1:
        file.reject(f"the gains of its {norm} are not all the same")
    return float(gains[0])
