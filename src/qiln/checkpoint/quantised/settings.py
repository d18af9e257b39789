"""Reads `quantization_config`, and refuses what would need other maths, before any download."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from qiln.checkpoint.quantised.dialects import require, restated
from qiln.errors import CheckpointError

_KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
_SYNONYMS = {
    "method": "quant_method",
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
}
METHODS = (
    "gptq",
    "awq",
    "compressed-tensors",
    "fp8",
    "mxfp4",
    "mlx",
    "modelopt",
    "auto-round",
    "bitnet",
)
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)


@dataclass(frozen=True)
class Scheme:
    """A module may have its own width and group size, so the tensors' shapes have the last word."""

    method: str
    bits: frozenset[int]
    blocks: frozenset[tuple[int, int]]  # the rows and columns that share a scale
    zeros_less_one: bool  # as GPTQ's first format stores them
    conv1d: bool  # the float checkpoint has the layers' matrices transposed
    symmetric: bool  # GPTQ's `sym`, which is true unless it is stated
    gptqmodel: tuple[int, ...]  # the release of GPTQModel that saved it, if one did
    needs_order: bool  # each module with several groups has a `g_idx`
    needs_zeros: bool
    by_module: Mapping[str, tuple[int, int]]  # MLX's bits and group sizes; "" has the usual ones
    ternary: str = ""  # how BitNet stores its weights: as a class of layer does, or "online"


@dataclass(frozen=True)
class _Weights:
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    sub_block_structure: Any = None
    symmetric: bool | None = True
    actorder: str | bool | None = None


@dataclass(frozen=True)
class _Group:
    weights: _Weights | None = None
    format: str | None = None


@dataclass(frozen=True)
class _Stated:
    quant_method: str
    bits: int = 4
    group_size: int | None = None
    weight_block_size: tuple[int, int] | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    version: str | None = None
    backend: str | None = None
    config_groups: dict[str, _Group | list[str]] | None = None
    sparsity_config: dict[str, Any] | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    static_groups: bool | None = None
    dynamic: Any = None  # GPTQModel's settings for single modules
    meta: Any = None
    by_module: dict[str, tuple[int, int]] | None = None


def with_own_settings(config: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Adds what only the quantiser's own file says. As in transformers, config.json wins."""
    given = _given(config) or {}
    if not given and isinstance(inner := own.get("quantization"), Mapping):  # modelopt's
        return (
            {**config, _KEYS[0]: {"quant_method": "modelopt", **inner}}
            if inner.get("quant_algo")
            else config
        )
    if not isinstance(given, Mapping) or given.get("quant_method") not in (None, "gptq", "awq"):
        return config
    own = {_SYNONYMS.get(key, key): value for key, value in own.items()}
    if not given and "bits" not in own:  # some other tool's file
        return config
    usual = {"quant_method": "awq" if "zero_point" in own else "gptq"}
    if given.get("format"):  # the same setting, under its newer name
        own.pop("checkpoint_format", None)
    return {**config, _KEYS[0]: {**usual, **own, **given}}


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """None for a float checkpoint."""
    given = restated(_given(config))
    if given is None:
        return None
    method = given.get("quant_method") if isinstance(given, Mapping) else None
    require("quant_method", method, *METHODS)
    try:
        stated = msgspec.convert(given, _Stated)
    except ValueError as error:
        raise CheckpointError(f"config.json has a damaged quantization_config: {error}") from error
    for key in ("transform_config", "rotation", "adapter", "is_marlin_format"):
        require(key, given.get(key) or None, None)
    layout = (stated.checkpoint_format or stated.format or "").lower()
    groups = [g for g in (stated.config_groups or {}).values() if isinstance(g, _Group)]
    weights = [group.weights for group in groups if group.weights]
    if method == "gptq":
        require("checkpoint_format", layout or "gptq", "gptq", "gptq_v2")
        require("bits", stated.bits, 2, 3, 4, 8)
    elif method == "awq":
        require("version", (stated.version or layout or "gemm").lower(), "gemm")
        require("backend", "llm-awq" if stated.backend == "llm-awq" else None, None)
        require("bits", stated.bits, 4)
    elif method == "compressed-tensors":
        for name in (layout, *(group.format for group in groups)):
            require("format", name or "dense", *_COMPRESSED_FORMATS)
        require("sparsity_config", (stated.sparsity_config or {}).get("format", "dense"), "dense")
        for each in weights:
            require("sub_block_structure", each.sub_block_structure, None)
    blocks = [stated.weight_block_size, *(each.block_structure for each in weights)]
    blocks += [(1, size or 0) for size in (stated.group_size, *(w.group_size for w in weights))]
    return Scheme(
        stated.quant_method,
        frozenset(each.num_bits for each in weights if 1 <= each.num_bits <= 8),
        frozenset(block for block in blocks if block and min(block) > 0),
        zeros_less_one=method == "gptq" and layout != "gptq_v2",
        conv1d=config.get("model_type") == "gpt2",
        symmetric=stated.sym is not False,
        gptqmodel=_gptqmodel_release(stated.meta),
        needs_order=_needs_order(stated, weights),
        needs_zeros=bool(weights) and all(each.symmetric is False for each in weights),
        by_module=stated.by_module or {},
        ternary=_ternary_form(given, config) if method == "bitnet" else "",
    )


def _ternary_form(given: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    kind, mode = given.get("linear_class", "bitlinear"), given.get("quantization_mode", "offline")
    require("linear_class", kind, "bitlinear", "autobitlinear")
    require("quantization_mode", mode, "offline", "online")
    require("use_rms_norm", given.get("use_rms_norm") or None, None)
    if kind == "bitlinear":  # it has no online mode
        return "bitlinear"
    if mode == "online":  # nothing in the file tells which matrices are to be rounded
        require("modules_to_not_convert", given.get("modules_to_not_convert"), None, ["lm_head"])
        require("model_type", config.get("model_type"), "bitnet", "llama")
        return "online"
    for key in ("attention_bias", "mlp_bias"):  # its scale would multiply them too
        require(key, config.get(key) or None, None)
    return "autobitlinear"


def _given(config: Mapping[str, Any]) -> Any:
    if isinstance(own := config.get("quantization"), Mapping) and "group_size" in own:
        return {**own, "quant_method": "mlx"}  # the other key may still be its source's
    return next((part[key] for part in _parts(config) for key in _KEYS if part.get(key)), None)


def _gptqmodel_release(meta: Any) -> tuple[int, ...]:
    quantisers = meta.get("quantizer") if isinstance(meta, Mapping) else ""
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(quantisers))
    return tuple(map(int, found.groups())) if found else ()


def _needs_order(stated: _Stated, weights: list[_Weights]) -> bool:
    if weights:
        return all(each.actorder in (True, "group", "dynamic") for each in weights)
    by_module = "desc_act" in str(stated.dynamic)
    return bool(stated.desc_act) and not stated.static_groups and not by_module


def float_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the model that the packed tensors stand for."""
    read_scheme(config)
    outer, *inner = ({k: v for k, v in part.items() if k not in _KEYS} for part in _parts(config))
    return {**outer, "text_config": inner[0]} if inner else outer


def _parts(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    inner = config.get("text_config")
    return [config, inner] if isinstance(inner, Mapping) else [config]
