"""From GGUF files to a checkpoint's config, tensors and generation settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from qiln.checkpoint.gguf import (
    deepseek,
    gemma,
    layer_norm,
    lfm,
    llama,
    mamba,
    muse,
    pooled,
    qwen3_5,
    qwen4,
    t5,
)
from qiln.checkpoint.gguf.container import Container, read_container
from qiln.checkpoint.gguf.conversion import Config, Conversion
from qiln.checkpoint.gguf.ollama.text import restated
from qiln.checkpoint.gguf.ollama.towers import Towers
from qiln.errors import UnsupportedError
from qiln.tensor import Tensor

ARCHITECTURES: dict[str, Callable[[Conversion], Config]] = {
    "bert": pooled.bert,
    "bitnet": llama.bitnet,
    "deepseek2": deepseek.deepseek2,
    "falcon": layer_norm.falcon,
    "gemma": gemma.gemma,
    "gemma-embedding": pooled.gemma_embedding,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gemma4-assistant": gemma.gemma4_assistant,
    "glm4moe": deepseek.glm4_moe,
    "gpt-oss": llama.gpt_oss,
    "gpt2": layer_norm.gpt2,
    "gptneox": layer_norm.gpt_neox,
    "granite": mamba.granite,
    "granite_swa": mamba.granite_swa,
    "granitehybrid": mamba.granite,
    "granitemoe": mamba.granite,
    "lfm2": lfm.lfm2,
    "lfm2moe": lfm.lfm2,
    "lfm3": lfm.lfm3,
    "llama": llama.llama,
    "mellum": llama.mellum,
    "minicpm3": deepseek.minicpm3,
    "mistral3": llama.mistral3,
    "mistral4": deepseek.mistral4,
    "mpt": layer_norm.mpt,
    "muse-glimmer": muse.muse_glimmer,
    "nemotron_h": mamba.nemotron_h,
    "nemotron_h_moe": mamba.nemotron_h,
    "nomic-bert": pooled.nomic_bert,
    "olmo2": llama.olmo2,
    "phi2": layer_norm.phi2,
    "phi3": llama.phi3,
    "qwen2": llama.qwen2,
    "qwen2vl": llama.qwen2_vl,
    "qwen3": llama.qwen3,
    "qwen35": qwen3_5.qwen35,
    "qwen35moe": qwen3_5.qwen35,
    "qwen3moe": llama.qwen3_moe,
    "qwen3next": qwen3_5.qwen3_next,
    "qwen3vl": llama.qwen3_vl,
    "qwen3vlmoe": llama.qwen3_vl,
    "qwen4exp": qwen4.qwen4exp,
    "smollm3": llama.smollm3,
    "starcoder": layer_norm.starcoder,
    "starcoder2": layer_norm.starcoder2,
    "t5": t5.t5,
}

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# GGUF keeps one id of generation_config.json's list. These are the others that models list there.
_END_TOKENS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"}
    | {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
)


@dataclass(frozen=True)
class GgufModel:
    config: Config
    tensors: dict[str, Tensor]
    generation_config: dict[str, Any]
    metadata: dict[str, Any]  # the tokenizer is in here
    towers: Towers | None = None  # those in the same file, as Ollama has them


def read_gguf(paths: Sequence[Path]) -> GgufModel:
    blob = restated(read_container(paths))
    container = blob.container
    architecture = _architecture(container)
    file = Conversion(container, architecture)
    config = ARCHITECTURES[architecture](file)
    config |= pooled.task_of(file, config)
    file.check_all_used()
    metadata = container.metadata
    tensors = file.converted | blob.draft_head
    return GgufModel(config, tensors, _generation_config(metadata), metadata, blob.towers)


def _architecture(container: Container) -> str:
    path, metadata = container.path, container.metadata
    if (kind := metadata.get("general.type", "model")) != "model":
        raise UnsupportedError(f"{path} is of the type {brief(kind)}; give the model's own file")
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise UnsupportedError(
            f"{path} has the architecture {brief(name)}, which is not supported; "
            f"the GGUF architectures are {', '.join(ARCHITECTURES)}"
        )
    if any(".hadamard." in key for key in metadata):
        raise UnsupportedError(f"{path} has weights folded with a Hadamard transform; use another")
    return name


def _generation_config(metadata: dict[str, Any]) -> dict[str, Any]:
    settings = {
        name: metadata[f"general.sampling.{key}"]
        for key, name in _SAMPLING.items()
        if f"general.sampling.{key}" in metadata
    }
    keys = (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))
    stops = [metadata[key] for key in keys if key in metadata]
    if isinstance(listed := metadata.get("tokenizer.ggml.eos_token_ids"), list):  # Ollama's
        stops += listed
    if isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        stops += [index for index, token in enumerate(tokens) if token in _END_TOKENS]
    return {**settings, **({"do_sample": True} if settings else {}), "eos_token_id": stops}
