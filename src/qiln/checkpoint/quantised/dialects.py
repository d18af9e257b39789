"""The settings of MLX, modelopt and auto-round, restated as those that `settings` reads."""

from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from qiln.errors import CheckpointError, UnsupportedError

_MLX_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
_MODELOPT_ALGORITHMS = (
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
)
_GPTQ, _GPTQ_V2 = ({"quant_method": "gptq", "format": name} for name in ("gptq", "gptq_v2"))
_AWQ = {"quant_method": "awq", "format": "gemm"}
_AUTO_ROUND_PACKINGS = {
    "auto_round": _GPTQ_V2,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:auto_gptq": _GPTQ,
    "auto_round:gptq": _GPTQ,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}


def restated(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    method = given.get("quant_method")
    if method in ("auto-round", "auto_round", "intel/auto-round"):
        return _auto_round(given)
    if str(method).startswith("modelopt") or (method is None and "quant_algo" in given):
        inner = given.get("quantization")
        algorithm = (inner if isinstance(inner, Mapping) else given).get("quant_algo")
        require("quant_algo", algorithm, *_MODELOPT_ALGORITHMS)
        return {"quant_method": "modelopt"}
    if method == "mlx":
        return {"quant_method": "mlx", "by_module": _mlx_modules(given)}
    return given


def _auto_round(given: Mapping[str, Any]) -> dict[str, Any]:
    """A module's own bits and groups show in its shapes. Its zeros are stored in any case."""
    backend = str(given.get("backend", ""))  # where the first releases named the packing
    older = "auto_round:awq" if "awq" in backend else "auto_round:gptq"
    if backend.startswith("auto_round") and not any(name in backend for name in ("awq", "gptq")):
        older = "auto_round"
    packing = given.get("packing_format") or older
    require("packing_format", packing, *_AUTO_ROUND_PACKINGS)
    require("data_type", str(given.get("data_type", "int")).partition("_")[0], "int")
    require("rotation_config", given.get("rotation_config") or given.get("hadamard_config"), None)
    kept = {key: given[key] for key in ("bits", "group_size") if key in given}
    return {**kept, "sym": False, **_AUTO_ROUND_PACKINGS[packing]}


def _mlx_modules(given: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """The bits and the group size of each module that has its own. The rest go by ""."""
    own = {module: each for module, each in given.items() if isinstance(each, Mapping)}
    sizes = {}
    for module, each in {**own, "": given}.items():
        require("mode", mode := each.get("mode", "affine"), *_MLX_MODES)
        bits, span = _MLX_MODES[mode]
        sizes[module] = bits, span = each.get("bits") or bits, each.get("group_size") or span
        require("bits", bits, 2, 3, 4, 5, 6, 8)
        if type(span) is not int or span < 1:
            raise CheckpointError(
                f"config.json has a damaged quantization: group_size {brief(span)}"
            )
    return sizes


def require(key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        others = f" (supported: {', '.join(map(str, supported))})" if supported[0] else ""
        raise UnsupportedError(
            f"the checkpoint is quantised with {key} = {brief(value)}, which Qiln does not read"
            f"{others}; use the model's float checkpoint, or a GGUF file"
        )
