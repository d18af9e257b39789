"""Sorts an adapter's tensors by module, and by the part that each plays there."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.tidying import TRAINING_WRAPPER
from qiln.errors import AdapterError
from qiln.info import ModuleNames
from qiln.progress import notice

Array = NDArray[Any]

WRONG_BASE = "use the base model that it was trained on"

_PREFIX = "base_model.model."
_NAME = r"(?:\.[^.]+)?"  # the adapter's: a live model's state dict has it, and a saved one has not
_ENDINGS = {
    "lora_A": rf"\.lora_(?:A{_NAME}\.weight|embedding_A{_NAME})",
    "lora_B": rf"\.lora_(?:B{_NAME}\.weight|embedding_B{_NAME})",
    "lora_bias": rf"\.lora_B{_NAME}\.bias",
    "magnitudes": rf"\.lora_magnitude_vector{_NAME}(?:\.weight)?",
    "tokens": rf"\.trainable_tokens_delta{_NAME}",
    "weight": r"\.weight",
    "bias": r"\.bias",
}
_PART = re.compile("(?:" + "|".join(f"(?P<{k}>{v})" for k, v in _ENDINGS.items()) + ")$")
_INNER_LAYERS = re.compile(r"(?:\.token_adapter|\.base_layer)+$")
_FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


@dataclass
class Module:
    """One module's tensors. Their parts are the keys of `_ENDINGS`.

    Of a module in `modules_to_save`, PEFT may also save the trained "copy weight" a second time,
    and the "original weight" that is then not run; and likewise for the bias.
    """

    path: str  # as the adapter spells it
    parts: dict[str, Array] = field(default_factory=dict)

    def trained(self, part: str) -> Array | None:
        return self.parts.get(part, self.parts.get(f"copy {part}"))


def collect_modules(
    arrays: Mapping[str, Array], names: ModuleNames, known: Container[str]
) -> dict[str, Module]:
    """By canonical path. `known` holds the model's own."""
    modules: dict[str, Module] = {}
    wrappers: set[str] = set()
    passed_over = []
    for name, values in arrays.items():
        wrappers.update(found[0] for found in TRAINING_WRAPPER.finditer(name))
        short_name = TRAINING_WRAPPER.sub("", name).removeprefix(_PREFIX)
        if names.passes_over(short_name):
            passed_over.append(short_name)
            continue
        path, part = _split(short_name, names, known)
        module = modules.setdefault(names.canonical(path), Module(path))
        if part in module.parts:
            raise AdapterError(f"it has two {part} for {path}; give one adapter's tensors")
        module.parts[part] = values
    if wrappers:
        notice(f"Passing over {', '.join(sorted(wrappers))} in an adapter's tensor names.")
    if passed_over:
        notice(
            f"Passing over {len(passed_over)} of an adapter's tensors, such as {passed_over[0]}: "
            "text does not go through them."
        )
    return modules


def _split(name: str, names: ModuleNames, known: Container[str]) -> tuple[str, str]:
    found = _PART.search(name)
    if found is None:
        return name, "weight"  # a parameter of its own, which will fit no site
    path, part = name[: found.start()], str(found.lastgroup)
    if part in ("lora_A", "lora_B"):
        return path, part  # in stacked experts, `base_layer` tells two parameters apart
    path = _INNER_LAYERS.sub("", path)
    if ".original_module" in path:
        return path.replace(".original_module", ""), f"original {part}"
    if ".modules_to_save" in path:
        plain = path.replace(".modules_to_save", "")
        if names.canonical(plain) not in known:
            plain = re.sub(rf"\.modules_to_save{_NAME}", "", path)
        return plain, f"copy {part}"
    return path, part


def require_floats(name: str, values: Array, dimensions: int) -> None:
    if values.dtype.type.__name__ not in _FLOAT_TYPES or values.ndim != dimensions:
        raise AdapterError(
            f"{name} is {values.dtype.type.__name__} {list(values.shape)}, not a "
            f"{'vector' if dimensions == 1 else 'matrix'} of floats; save it again"
        )


def checked_copy(name: str, values: Array, dimensions: int = 2) -> Array:
    """Finite floats in memory of their own. 16-bit types stay as they are."""
    require_floats(name, values, dimensions)
    type_name = values.dtype.type.__name__
    if type_name in _INFINITY_BITS and values.dtype.isnative:
        values = np.array(values, order="C")
        # Several times faster than isfinite, which widens these types one value at a time.
        finite = (values.view(np.uint16) & 0x7FFF).max(initial=0) < _INFINITY_BITS[type_name]
    else:
        with np.errstate(over="ignore"):
            values = np.array(values, dtype=np.float32, order="C")
        finite = np.isfinite(values).all()
    if not finite:
        raise AdapterError(f"{name} holds NaN or infinity; use an earlier training checkpoint")
    return values
