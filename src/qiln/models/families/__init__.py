"""Every supported family, by its `model_type`. An entry here enrols it in the parity tests."""

from qiln.models.families import (
    bert,
    bitnet,
    deberta,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt,
    gpt_neox,
    gpt_oss,
    granite,
    lfm,
    llama,
    mpt,
    muse,
    nemotron,
    opt,
    phi,
    qwen,
    qwen3_5,
    qwen4,
    starcoder2,
)
from qiln.models.parts import Family

FAMILIES: dict[str, Family] = {
    "bitnet": bitnet.bitnet,
    "codegen": gpt.codegen,
    "falcon": falcon.falcon,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "glm4_moe": glm.glm4_moe,
    "gpt2": gpt.gpt2,
    "gpt_bigcode": gpt.gpt_bigcode,
    "gpt_neox": gpt_neox.gpt_neox,
    "gpt_oss": gpt_oss.gpt_oss,
    "gptj": gpt.gptj,
    "granite": granite.granite,
    "granite_swa": granite.granite_swa,
    "granitemoe": granite.granitemoe,
    "granitemoe_swa": granite.granitemoe_swa,
    "granitemoehybrid": granite.granitemoehybrid,
    "lfm2": lfm.lfm2,
    "lfm2_moe": lfm.lfm2_moe,
    "lfm3": lfm.lfm3,
    "llama": llama.llama,
    "mellum": qwen.mellum,
    "minicpm5_moe": glm.minicpm5_moe,
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "mpt": mpt.mpt,
    "nemotron_h": nemotron.nemotron_h,
    "olmo2": llama.olmo2,
    "olmo3": llama.olmo3,
    "opt": opt.opt,
    "phi": phi.phi,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe_text,
    "qwen3_5_text": qwen3_5.qwen3_5_text,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen4_exp_text": qwen4.qwen4_exp_text,
    "qwen4_moe_text": qwen4.qwen4_moe_text,
    "qwen4_text": qwen4.qwen4_text,
    "smollm3": llama.smollm3,
    "starcoder2": starcoder2.starcoder2,
}

# These are found only inside a multimodal checkpoint, and are tested through its wrapper.
INNER_FAMILIES: dict[str, Family] = {
    "muse_glimmer_text": muse.muse_glimmer_text,
    "qwen2_5_vl_text": qwen.qwen2_5_vl_text,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe_text,
    "qwen3_vl_text": qwen.qwen3_vl_text,
}

# These embed or classify, and cannot generate.
ENCODERS: dict[str, Family] = {
    "bert": bert.bert,
    "deberta-v2": deberta.deberta_v2,
    "distilbert": bert.distilbert,
    "modernbert": bert.modernbert,
    "mpnet": bert.mpnet,
    "nomic_bert": bert.nomic_bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.xlm_roberta,
}

# Checkpoints that hold only a draft head, for a model of another checkpoint.
DRAFT_HEADS: dict[str, Family] = {
    "gemma4_assistant": gemma4.gemma4_assistant,
    "gemma4_unified_assistant": gemma4.gemma4_unified_assistant,
    "qwen3_5_mtp": qwen3_5.qwen3_5_mtp,
}
