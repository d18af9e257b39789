"""Checkpoints of random bfloat16 weights, which are as good as real ones for measuring speed."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

_RUN = 1 << 24


def write_random_checkpoint(
    folder: Path, config: Mapping[str, object], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Writes safetensors by hand, since its library wants every tensor in memory at once."""
    folder.mkdir(parents=True, exist_ok=True)
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    # Drawing billions of numbers would take minutes, so matrices are random windows of one pool.
    rng = np.random.default_rng(0)
    pool = (rng.standard_normal(2 * _RUN, np.float32) / 64).astype(ml_dtypes.bfloat16)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for shape in shapes.values():
            for left in range(math.prod(shape), 0, -_RUN):
                window = pool[rng.integers(_RUN) :][: min(left, _RUN)]
                file.write((window if len(shape) > 1 else np.ones_like(window)).view(np.uint8).data)
    (folder / "config.json").write_text(json.dumps(config))
