"""Assembles attention that has a vector for each distance."""

from dataclasses import replace

import numpy as np

from qiln.graph import ops
from qiln.graph.assemble.parts import Layer, Parts
from qiln.graph.weights import derived
from qiln.models.spec import AttentionSpec, RelativeSpec
from qiln.tensor import Tensor


def add_relative_attention(
    layer: Layer, q: str, k: str, v: str, attention: AttentionSpec, spec: RelativeSpec
) -> str:
    parts, names, width = layer.parts, layer.names.relative, attention.heads * attention.head_dim

    def projection(part: str, own: str) -> ops.Projection:
        site = layer.name(f"distance_{part}")
        if not spec.shared:
            module = f"{layer.module}.{getattr(names, part)}"
            weight = parts.weights.take(f"{module}.weight", (width, layer.width))
            return parts.projection(site, module, weight, spec.bias)
        # A second site of the same module, so that an adapter changes both.
        parts.sites.append(replace(next(x for x in parts.sites if x.name == own), name=site))
        linear = next(op for op in parts.ops if isinstance(op, ops.Linear) and op.out == own)
        return replace(linear.projection, site=site)

    def bias(part: str) -> Tensor | None:
        if not spec.query_biases:
            return None
        stored = layer.tensor(part, getattr(names, part), attention.heads, attention.head_dim)
        return derived(stored, (width,), np.ravel)

    return parts.add(
        ops.RelativeAttention(
            layer.name("attention"),
            q,
            k,
            v,
            attention.heads,
            attention.scale,
            _sinusoids(parts, spec) if spec.rows is None else _learned(parts, spec, spec.rows),
            spec.buckets,
            projection("keys", k) if spec.keys else None,
            projection("queries", q) if spec.queries else None,
            bias("content_bias"),
            bias("position_bias"),
        )
    )


def _sinusoids(parts: Parts, spec: RelativeSpec) -> Tensor:
    shape = 2 * spec.reach + 1, parts.width

    def read() -> np.ndarray:
        frequencies = 1e4 ** (-np.arange(0, shape[1], 2) / shape[1])
        angles = np.outer(np.arange(-spec.reach, spec.reach + 1), frequencies)
        return np.stack([np.sin(angles), np.cos(angles)], 2).reshape(shape).astype(np.float32)

    return Tensor(f"{parts.prefix}distances.weight", shape, "float32", read)


def _learned(parts: Parts, spec: RelativeSpec, rows: int) -> Tensor:
    names, width, norm = parts.names.relative, parts.width, spec.norm
    table = parts.weights.take(f"{parts.under_root(names.table)}.weight", (rows, width))
    table = replace(table, name=f"{parts.prefix}distances.weight")
    if norm is None:
        return table
    module = parts.under_root(names.table_norm)
    gain, bias = (parts.weights.take(f"{module}.{kind}", (width,)) for kind in ("weight", "bias"))

    def read() -> np.ndarray:
        x = table.as_float32().astype(np.float64)
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + norm.eps)
        return np.asarray(x * gain.as_float32() + bias.as_float32(), np.float32)

    return Tensor(table.name, table.shape, "float32", read)
