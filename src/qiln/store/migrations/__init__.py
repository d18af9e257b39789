"""All that Qiln knows of older formats. Each `format_N` takes stored data one version forward.

Readers migrate in memory, so what a user has stored is never rewritten. Damage shows as a
ValueError.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from qiln.store.cache import FORMAT_VERSION

if TYPE_CHECKING:
    from onnx import GraphProto


def current_manifest(content: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """The JSON of an export's or package's manifest. `folder` holds its files."""
    with _steps(content["version"]) as steps:
        for step in steps:
            content = step.next_manifest(content, folder)
    return content


def current_graph_info(info: Any, version: int, graph: "GraphProto") -> Any:
    """The JSON of the `ModelInfo` in an ONNX file."""
    with _steps(version) as steps:
        for step in steps:
            info = step.next_graph_info(info, graph)
    return info


def may_be_left_by_a_compile(export: Mapping[str, Any]) -> bool:
    """Up to format 2, every compile cached an export, with nothing to tell it from a user's."""
    return bool(export["version"] <= 2)


def unrecorded_hub_id(package: Mapping[str, Any]) -> str | None:
    """Up to format 2, only this name tells the source. A folder's has no owner, and no path."""
    name = str(package["model"])
    return name if package["version"] <= 2 and name.find("/") > 0 else None


@contextmanager
def _steps(version: int) -> Iterator[list[ModuleType]]:
    steps = [import_module(f"{__name__}.format_{n}") for n in range(version, FORMAT_VERSION)]
    try:
        yield steps
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its model is not described as in format {version}") from error
