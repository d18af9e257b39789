import json

import numpy as np

from qiln.checkpoint.quantised import unpack
from qiln.checkpoint.weights import Stored, numpy_type
from tests.support.fuzz import fuzz, mutate_json

GROUP = {"config_groups": {"0": {"weights": {"num_bits": 4, "group_size": 32}}}}
ZEROS = {"m.qzeros": ["int32", 2, 2], "m.scales": ["float16", 2, 16]}
CHECKPOINTS = [
    ({"quant_method": "gptq", "group_size": 32}, {"m.qweight": ["int32", 8, 16], **ZEROS}),
    ({"quant_method": "awq", "group_size": 32}, {"m.qweight": ["int32", 64, 2], **ZEROS}),
    (
        {"quant_method": "fp8", "weight_block_size": [8, 48]},
        {"w": ["float8_e4m3fn", 3, 16, 64], "w_scale_inv": ["float32", 3, 2, 2]},
    ),
    (
        {"quant_method": "mxfp4"},
        {"w_blocks": ["uint8", 3, 16, 2, 16], "w_scales": ["uint8", 3, 16, 2]},
    ),
    (
        {"quant_method": "compressed-tensors", **GROUP},
        {
            "w_packed": ["int32", 16, 8],
            "w_scale": ["bfloat16", 16, 2],
            "w_shape": ["int64", 2],
            "w_zero_point": ["int32", 2, 2],
            "v": ["int8", 16, 64],
            "v_scale": ["float16", 16, 1],
            "v_zero_point": ["int8", 16, 1],
            "u_packed": ["uint8", 16, 32],
            "u_scale": ["float8_e4m3fn", 16, 4],
            "u_global_scale": ["float32", 1],
        },
    ),
]
TYPES = ("int32", "int8", "uint8", "float16", "float8_e5m2", "float8_e8m0fnu", "int64")


def test_changed_settings_types_and_shapes_are_unpacked_or_refused():
    def attempt(rng):
        settings, described = json.loads(json.dumps(rng.choice(CHECKPOINTS)))
        entry, change, size = rng.choice(list(described.values())), rng.random(), [16, 64]
        if change < 0.3:
            settings = mutate_json(rng, settings)
        elif change < 0.45:
            entry[0] = rng.choice(TYPES)
        elif change < 0.9:
            at = rng.randrange(1, len(entry) + 1)
            entry[at : at + rng.choice((0, 1, 1, 4))] = rng.choices(
                (1, 2, 3, 16, 33), k=rng.randrange(2)
            )
        else:
            size[rng.randrange(2)] = rng.choice((0, -1, 1, 63, 2**40))
        arrays = {}
        for name, (dtype, *shape) in described.items():
            values = np.resize(size if name == "w_shape" else 1, shape).astype(numpy_type(dtype))
            arrays[name] = Stored(name, tuple(shape), dtype, values.view)
        for weight in unpack({"quantization_config": settings}, arrays, "m")[0].values():
            assert weight.read().shape == weight.shape

    assert all(fuzz(attempt, rounds=1500))
