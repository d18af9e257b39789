import json
import math

import numpy as np
from safetensors.numpy import save

from qiln.checkpoint.weights import INDEX_FILE
from tests.support.files import read_weights
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json

TENSORS = {
    "a": np.ones((4, 6), np.float32),
    "b": np.ones(5, np.float16),
    "h.attn.bias": np.ones(3, np.uint8),
}


def test_changed_shards_and_indexes_are_read_or_refused(tmp_path):
    original = save(TENSORS, {"format": "pt"})
    end = 8 + int.from_bytes(original[:8], "little")
    index = {"metadata": {}, "weight_map": dict.fromkeys(TENSORS, "1.safetensors")}

    def attempt(rng):
        data, listing, choice = original, index, rng.random()
        if choice < 0.4:
            data = mutate_bytes(rng, original, within=end)
        elif choice < 0.8:
            header = json.dumps(mutate_json(rng, json.loads(original[8:end]))).encode()
            data = len(header).to_bytes(8, "little") + header + original[end:]
        else:
            listing = mutate_json(rng, index)
        (tmp_path / "1.safetensors").unlink(missing_ok=True)  # it may still be mapped
        (tmp_path / "1.safetensors").write_bytes(data)
        (tmp_path / INDEX_FILE).write_text(json.dumps(listing))
        for tensor in read_weights(tmp_path).values():
            assert tensor.as_float32().size == math.prod(tensor.shape)

    accepted, refused = fuzz(attempt, rounds=400)
    assert accepted and refused
