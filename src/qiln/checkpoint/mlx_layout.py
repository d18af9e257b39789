"""Undoes what mlx-lm rearranges in a checkpoint, quantised or not."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from qiln.checkpoint.changes import as_convolution, joined, less_one
from qiln.errors import CheckpointError
from qiln.progress import notice
from qiln.tensor import Tensor, take_matrix

_STACK = re.compile(
    r"(.+?)\.(?:switch_mlp|experts\.switch_glu|experts)\.(\w+_proj|fc[12])\.(weight|bias)"
)
_PARTS = {"fc1": "up_proj", "fc2": "down_proj"}
_CONVOLUTION = re.compile(
    r"\.(linear_attn\.conv1d|mamba\.conv1d|mixer\.conv1d|conv\.conv)\.weight$"
)
_RAISED_GAIN = re.compile(r"(layernorm|model\.norm|\.[qk]_norm)\.weight$")
# kv_b_proj, parted as in GGUF files.
_LATENT_HALVES = {".embed_q.": ".k_b_proj.", ".unembed_out.": ".v_b_proj."}
_MOST_EXPERTS = 1024


def as_transformers(config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """No setting marks a float checkpoint as MLX's, so its names and shapes must."""
    result = dict(each for name, tensor in tensors.items() for each in _unstacked(name, tensor))
    swapped = [
        name
        for name, tensor in result.items()
        if _CONVOLUTION.search(name) and tensor.shape[2:] == (1,) and tensor.shape[1] > 1
    ]
    for name in swapped:
        result[name] = as_convolution(result[name])
    if any(".linear_attn." in name for name in swapped):  # Qwen's, whose gains have had 1 added
        for name in filter(_RAISED_GAIN.search, list(result)):
            result[name] = less_one(result[name])
    if str(config.get("model_type")).startswith("qwen"):  # mlx-vlm's, with its own name and layout
        tower = [name for name in result if name.startswith("vision_tower.")]
        result = {name: tensor for name, tensor in result.items() if name not in tower}
        if tower:
            notice(f"passing over {len(tower)} tensors of a tower in MLX's layout")
    if config.get("model_type") == "granitemoehybrid":
        _join_granite_mlps(result)
    for old, new in _LATENT_HALVES.items():
        result = {name.replace(old, new): tensor for name, tensor in result.items()}
    return {name: t if t.name == name else replace(t, name=name) for name, t in result.items()}


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    found = _STACK.fullmatch(name)
    rank = 3 if name.endswith("weight") else 2
    if not found or len(tensor.shape) != rank or tensor.shape[0] > _MOST_EXPERTS:
        yield name, tensor
        return
    owner, part, kind = found.groups()
    for expert in range(tensor.shape[0]):
        yield (
            f"{owner}.experts.{expert}.{_PARTS.get(part, part)}.{kind}",
            take_matrix(tensor, expert),
        )


def _join_granite_mlps(tensors: dict[str, Tensor]) -> None:
    for name in [name for name in tensors if name.endswith(".mlp.gate_proj.weight")]:
        layer = name.removesuffix("mlp.gate_proj.weight")
        gate, up, down = (
            _pop(tensors, f"{layer}mlp.{x}_proj.weight") for x in ("gate", "up", "down")
        )
        if gate.shape != up.shape:
            raise CheckpointError(f"{gate.name} and {up.name} differ in shape; fetch them again")
        tensors[f"{layer}shared_mlp.input_linear.weight"] = joined(gate, up)
        tensors[f"{layer}shared_mlp.output_linear.weight"] = down


def _pop(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"the checkpoint has no tensor {name}; fetch it again")
    return tensors.pop(name)
