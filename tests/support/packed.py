"""Random packed weights, in each of the schemes that checkpoints use."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from qiln.graph import ops
from qiln.graph.fields import rewrite
from qiln.tensor import E2M1, Packing, Part, integer_levels, packed

HALF, BYTE = ("float16", 32), ("uint8", 32)
TWO_LEVELS = (("float16", 256), BYTE)
FP8 = tuple(np.arange(256, dtype="u1").view(ml_dtypes.float8_e4m3fn).astype(float).tolist())
# The levels, and then the type and span of each part.
SCHEMES = {
    "Q4_0": (integer_levels(4, 8), {"scales": [HALF]}),
    "Q4_1": (integer_levels(4), {"scales": [HALF], "offsets": [HALF]}),
    "Q5_0": (integer_levels(5, 16), {"scales": [HALF]}),
    "Q5_1": (integer_levels(5), {"scales": [HALF], "offsets": [HALF]}),
    "Q8_0": (integer_levels(8, 128), {"scales": [HALF]}),
    "Q3_K": (integer_levels(3, 4), {"scales": [("float16", 256), ("int8", 16)]}),
    "Q4_K": (integer_levels(4), {"scales": TWO_LEVELS, "offsets": TWO_LEVELS}),
    "Q5_K": (integer_levels(5), {"scales": TWO_LEVELS, "offsets": TWO_LEVELS}),
    "Q6_K": (integer_levels(6, 32), {"scales": [("float16", 256), ("int8", 16)]}),
    "MXFP4": (E2M1, {"scales": [("float8_e8m0fnu", 32)]}),
    "AWQ": (integer_levels(4), {"scales": [("float16", 128)], "zeros": [("uint8", 128)]}),
    "GPTQ": (integer_levels(4), {"scales": [("float16", 64)], "zeros": [("uint8", 64)]}),
    "W4A16": (integer_levels(4, 8), {"scales": [("bfloat16", 128)]}),
    "FP8": (FP8, {"scales": [("float32", 128)]}),
    "Q1_0": ((-1.0, 1.0), {"scales": [("float16", 128)]}),
    "TQ2_0": (integer_levels(2, 1), {"scales": [("float16", 256)]}),
}


def random_packed(scheme, shape, name="weight", seed=0):
    """GPTQ has an activation order. The weights are about 0.1 in size."""
    rng, (levels, kinds), (rows, columns) = np.random.default_rng(seed), SCHEMES[scheme], shape
    reach = np.nanstd(levels) * (16 if len(kinds["scales"]) == 2 else 1)

    def part(kind, dtype, span):
        size = rows, -(-columns // span)
        if "int8" in dtype:
            values = rng.integers(-32 * (dtype == "int8"), 17 if kind == "zeros" else 32, size)
        else:
            values = rng.uniform(0.05, 0.15, size) / reach
            values *= -np.mean(levels) if kind == "offsets" else 1
        return Part(dtype, span, values.astype(dtype).__getitem__)

    codes = rng.choice(np.flatnonzero(np.isfinite(levels)), shape).astype("u1")
    parts = {kind: tuple(part(kind, *each) for each in kinds[kind]) for kind in kinds}
    (zeros,) = parts.pop("zeros", [None])
    order = rng.permutation(columns).astype("i4") if scheme == "GPTQ" else None
    codes = Part("uint8", 1, codes.__getitem__)
    return packed(name, shape, Packing(levels, codes, zeros=zeros, order=order, **parts))


def with_packed_weights(graph, schemes):
    """Each matrix but the routers gets random weights, in the next of these schemes."""
    made = {}

    def swap(item):
        field = {ops.Projection: "weight", ops.Embed: "table"}.get(type(item))
        if field is None or item.site.endswith("router"):
            return item
        old, index = getattr(item, field), len(made)
        if old.name not in made:
            made[old.name] = random_packed(
                schemes[index % len(schemes)], old.shape, old.name, index
            )
        return replace(item, **{field: made[old.name]})

    return replace(graph, ops=tuple(rewrite(op, swap) for op in graph.ops))


def expanded(graph):
    """The same weights, as plain floats."""
    plain = lambda item: replace(item, packing=None) if hasattr(item, "packing") else item  # noqa: E731
    return replace(graph, ops=tuple(rewrite(op, plain) for op in graph.ops))
