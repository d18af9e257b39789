"""Every supported family, by its `model_type`. An entry here enrols it in the parity tests."""

from qiln.models.families import (
    falcon,
    gemma,
    gpt,
    gpt_neox,
    llama,
    mpt,
    opt,
    phi,
    qwen,
    starcoder2,
)
from qiln.models.parts import Family

FAMILIES: dict[str, Family] = {
    "codegen": gpt.codegen,
    "falcon": falcon.falcon,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gpt2": gpt.gpt2,
    "gpt_bigcode": gpt.gpt_bigcode,
    "gpt_neox": gpt_neox.gpt_neox,
    "gptj": gpt.gptj,
    "granite": llama.granite,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "mpt": mpt.mpt,
    "olmo2": llama.olmo2,
    "opt": opt.opt,
    "phi": phi.phi,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "starcoder2": starcoder2.starcoder2,
}
