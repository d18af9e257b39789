"""Assembles SigLIP's pooling: one learned query attends to the patches, and an MLP follows."""

from dataclasses import replace

import numpy as np

from qiln.graph import ops
from qiln.graph.assemble.parts import Parts
from qiln.models.towers.spec import PoolByQuery
from qiln.runner import Floats
from qiln.tensor import Tensor


def add_query_pool(parts: Parts, out: str, x: str, spec: PoolByQuery) -> str:
    """Every row asks the same query, so the first row of plain attention is the result."""
    width, module, take = parts.width, spec.module, parts.weights.take
    fused = f"{module}.attention.in_proj"
    weight, bias = take(f"{fused}.weight", (3 * width, width)), take(f"{fused}.bias", (3 * width,))
    probe = take(f"{module}.probe", (1, 1, width))

    def query() -> Floats:
        product = weight.as_float32()[:width] * probe.as_float32().astype(np.float64).ravel()
        return np.asarray(product.sum(axis=1) + bias.as_float32()[:width], np.float32)

    def share(part: str, start: int) -> str:
        name, rows = f"{out}.{part}", ((start, start + width),)
        return parts.add(ops.Linear(name, x, parts.projection(name, fused, weight, True, rows)))

    def linear(part: str, x: str, path: str, *shape: int) -> str:
        """These meet one row for a whole picture, so they cost little to keep unrounded."""
        name, path = f"{out}.{part}", f"{module}.{path}"
        projection = parts.projection(name, path, take(f"{path}.weight", shape), bias=True)
        return parts.add(ops.Linear(name, x, projection, role="router"))

    # A norm with no gain gives its bias for every row.
    zeros = Tensor(f"{out}.q.weight", (width,), "float32", lambda: np.zeros(width, np.float32))
    constant = replace(zeros, name=f"{out}.q.bias", read=query)
    q = parts.add(ops.Norm(f"{out}.q", x, "layer", width, spec.norm.eps, zeros, constant))
    head_dim = width // spec.heads
    attention = ops.Attention(
        out=f"{out}.attention",
        q=q,
        k=share("k", width),
        v=share("v", 2 * width),
        layer=0,
        heads=spec.heads,
        kv_heads=spec.heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        causal=False,
    )
    y = parts.add(ops.Pool(f"{out}.pool", parts.add(attention), "first"))
    y = linear("out", y, "attention.out_proj", width, width)
    z = parts.norm(f"{out}.norm", y, spec.norm, f"{module}.layernorm", width)
    z = linear("up", z, "mlp.fc1", spec.mlp.width, width)
    z = parts.add(ops.Activate(f"{out}.activated", z, spec.mlp.activation))
    z = linear("down", z, "mlp.fc2", width, spec.mlp.width)
    return parts.add(ops.AddResidual(f"{out}.sum", y, z))
