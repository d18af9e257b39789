"""A LoRA adapter in llama.cpp's form, as the config and the tensors that PEFT would save."""

import re
from pathlib import Path
from reprlib import repr as brief
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.gguf import common
from qiln.checkpoint.gguf.container import read_container
from qiln.checkpoint.gguf.conversion import Conversion
from qiln.errors import AdapterError

_PERMUTED = ("llama", "mistral3", "smollm3")
_PLAIN = ("gemma", "gemma2", "gemma3", "olmo2", "qwen2", "qwen2vl", "qwen3", "qwen3vl")
_FACTOR = re.compile(
    r"(blk\.\d+\.(?:attn_(?:q|k|v|output)|ffn_(?:gate|up|down))\.weight)\.lora_[ab]"
)
_ADVICE = "name its PEFT folder in the config file instead"


def read_lora(path: Path, base: Path) -> tuple[dict[str, Any], dict[str, NDArray[np.float32]]]:
    """`base` is the GGUF file of its model, which alone knows the size of a head."""
    adapter, model = read_container([path]), read_container([base])
    settings, architecture = adapter.metadata, model.metadata.get("general.architecture")
    if settings.get("adapter.type") != "lora" or any("alora" in key for key in settings):
        raise AdapterError(f"{path} is not a plain LoRA adapter")
    if settings.get("general.architecture") != architecture:
        raise AdapterError(f"{path} is an adapter for another architecture than {architecture}")
    if architecture not in _PERMUTED + _PLAIN:
        raise AdapterError(f"GGUF adapters for {brief(architecture)} are not supported; {_ADVICE}")
    downs, file = Conversion(model, architecture), Conversion(model, architecture)
    downs.tensors, file.tensors = {}, {}
    for name, tensor in adapter.tensors.items():
        if not (factor := _FACTOR.fullmatch(name)) or len(tensor.shape) != 2:
            raise AdapterError(f"{path} has {brief(name)}, which is not supported; {_ADVICE}")
        (downs if name.endswith("a") else file).tensors[factor[1]] = tensor
    if not file.tensors or downs.tensors.keys() != file.tensors.keys():
        raise AdapterError(f"{path} lacks some of its factors; make it again")
    if architecture in _PERMUTED:
        common.unpermute_qk(file)
    for factors in (downs, file):
        factors.rename(common.LAYERS, common.LLAMA_NAMES)
    if not isinstance(alpha := settings.get("adapter.lora.alpha", 0), int | float):
        raise AdapterError(f"{path} has the alpha {brief(alpha)}; make it again")
    rank = max(tensor.shape[0] for tensor in downs.converted.values())
    tensors = {}
    for name, down in downs.converted.items():
        own = down.shape[0]  # llama.cpp scales each pair by its own rank
        up = file.converted[name].as_float32() * np.float32(alpha / own if alpha else 1)
        module = f"base_model.model.{name.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = np.pad(down.as_float32(), ((0, rank - own), (0, 0)))
        tensors[f"{module}.lora_B.weight"] = np.pad(up, ((0, 0), (0, rank - own)))
    modules = sorted(name.removesuffix(".weight") for name in downs.converted)
    return {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules}, tensors
