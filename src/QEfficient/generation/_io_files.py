"""Dumps of a run's tensors, in the form that the vendor's tools replay."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from QEfficient._target import PathLike
from qiln.errors import OptionError
from qiln.store.disk import is_inner_path, write_atomically, writing_to
from qiln.targets.fixed.signature import RETAINED


def write_io_files(
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    write_io_dir: PathLike,
    write_io_subdir: str,
    write_io_name: str,
    include_dims: bool = False,
    reset: bool = False,
) -> None:
    """Writes each array, and adds the run to the index. `reset` starts the index afresh."""
    folder = Path(write_io_dir)
    index = folder / f"{write_io_name}.json"
    with writing_to(folder):
        runs = [] if reset else _earlier_runs(index)
        (folder / write_io_subdir).mkdir(parents=True, exist_ok=True)
        entries = []
        for direction, arrays in (("in", inputs), ("out", outputs)):
            for name, value in arrays.items():
                if not is_inner_path(name) or "/" in name:
                    raise OptionError(f"the tensor name {name!r} cannot be a file's name")
                array, path = np.asarray(value), f"{write_io_subdir}/{name}.raw"
                (folder / path).write_bytes(array.tobytes())
                entry: dict[str, Any] = {
                    "path": path,
                    "io-direction": direction,
                    "elem-size": array.itemsize,
                    "map-to": name,
                }
                if include_dims or name.endswith(RETAINED):
                    entry["dims"] = list(array.shape)
                entries.append(entry)
        write_atomically(index, json.dumps({"IO-files": [*runs, entries]}, indent=1))


def _earlier_runs(index: Path) -> list[Any]:
    try:
        return list(json.loads(index.read_bytes())["IO-files"])
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        raise OptionError(f"{index} is not an index of IO files; pass reset=True") from None
