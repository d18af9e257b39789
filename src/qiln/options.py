"""How a model is compiled and run."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from qiln.errors import OptionError
from qiln.inputs import whole_number
from qiln.record import Record
from qiln.wording import suggestion

ROTATED = ("q8", "q6", "q5", "q4", "q3")  # the weight formats that are calibrated
CHOICES = {
    "target": ("cpu", "onnxruntime", "torch", "qaic"),
    "weights": ("exact", *ROTATED, "int8", "mxfp6", "int4", "checkpoint"),
    "kv": ("float32", "float16", "q8", "mxint8"),
}
LARGEST = {
    "ctx_len": 2**24,  # float32 holds every position up to here exactly
    "max_batch": 2**16,
    "prefill_chunk": 2**24,
    "threads": 2**12,
    "kv_memory": 2**60,
    "cores": 2**10,
    "mos": 2**10,
    "max_image_pixels": 2**26,
}
DEFAULT_IMAGE_PIXELS = 1024 * 1024
SWITCHES = ("continuous_batching", "depth_first", "emit_only")


class _Unchosen(str):
    """The default target, which gives way to that of a package that is opened by its path."""


@dataclass(frozen=True, eq=False, repr=False)
class Options(Record):
    """None leaves the choice to the target. A target refuses, by name, what it cannot honour."""

    target: str = _Unchosen("cpu")  # cpu, onnxruntime, torch or qaic
    weights: str | None = None  # exact, q8, q6, q5, q4, q3, int8, mxfp6, int4 or checkpoint
    kv: str | None = None  # float32, float16, q8 or mxint8
    ctx_len: int | None = None
    max_batch: int | None = None
    prefill_chunk: int | None = None
    threads: int | None = None
    devices: tuple[int, ...] | None = None  # NUMA nodes on cpu, cards on qaic
    kv_memory: int | None = None  # cpu: the most bytes that KV pages may take
    max_image_pixels: int | None = None  # a picture is read at about this size, at most
    continuous_batching: bool | None = None  # fixed shapes: False runs max_batch rows in step
    providers: tuple[str, ...] | None = None  # onnxruntime
    torch_device: str | None = None  # torch: "cpu", "cuda" or "cuda:1"
    cores: int | None = None  # qaic, per device
    mos: int | None = None  # qaic
    depth_first: bool | None = None  # qaic
    compiler_options: tuple[tuple[str, str | int | float | bool], ...] | None = None  # qaic
    compiler_files_digest: str | None = None  # qaic: of the files they name, for the cache key
    emit_only: bool | None = None  # qaic: write the compiler's inputs and command, and stop
    draft_lengths: tuple[int, ...] | None = None  # qaic: a decode shape of k + 1 tokens for each k
    sdk_version: str | None = None  # qaic: that of the installed SDK, filled in for the cache key
    calibration: str | None = None  # cpu: a text file, for q8 to q4 to be calibrated on
    calibration_digest: str | None = None  # cpu: that file's, filled in for the cache key

    def __post_init__(self) -> None:
        for name in OPTION_NAMES:
            value = getattr(self, name)
            if value is not None or name == "target":
                object.__setattr__(self, name, _checked(name, value))

    @classmethod
    def parse(cls, /, **given: Any) -> "Options":
        """Takes a caller's keywords, with lists and dicts for tuples, and None for a default."""
        for name in given:
            if name not in OPTION_NAMES:
                hint = suggestion(name, OPTION_NAMES) or f"; choose from {', '.join(OPTION_NAMES)}"
                raise OptionError(f"unknown option {name!r}{hint}")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def chosen(self) -> dict[str, Any]:
        """The options that have been given a value."""
        values = ((name, getattr(self, name)) for name in OPTION_NAMES)
        return {k: v for k, v in values if v is not None and not isinstance(v, _Unchosen)}


OPTION_NAMES = tuple(field.name for field in fields(Options))


def _checked(name: str, value: Any) -> Any:
    if name in CHOICES:
        if not isinstance(value, str) or value not in CHOICES[name]:
            raise OptionError(f"unknown {name} {value!r}; choose from {', '.join(CHOICES[name])}")
        return value
    if name in LARGEST:
        return whole_number(name, value, OptionError, 1, LARGEST[name])
    if name in SWITCHES:
        if not isinstance(value, bool):
            raise OptionError(f"{name} must be True or False, not {value!r}")
        return value
    if name == "devices":
        return _distinct(
            name, [whole_number("a device", v, OptionError, 0, 2**16) for v in _listed(value)]
        )
    if name == "draft_lengths":
        lengths = (whole_number("a draft length", v, OptionError, 0, 64) for v in _listed(value))
        return _distinct(name, sorted(lengths))
    if name == "calibration" and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "providers":
        return _distinct(name, [_text("a provider", v) for v in _listed(value)])
    if name == "compiler_options":
        return _compiler_options(value)
    return _text(name, value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} must be a name, not {value!r}")
    return value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _distinct(name: str, values: list[Any]) -> tuple[Any, ...]:
    if not values or len(set(values)) < len(values):
        raise OptionError(f"{name} must list at least one, and none twice; got {values}")
    return tuple(values)


def _compiler_options(value: Any) -> tuple[tuple[str, Any], ...]:
    pairs = list(value.items()) if isinstance(value, Mapping) else _listed(value)
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or not isinstance(pair[1], str | int | float):
            raise OptionError(
                f"compiler_options maps names to text, numbers or True; {pair!r} does not fit"
            )
    return tuple((_text("a compiler option", name), setting) for name, setting in pairs)
