"""Assembles an attention branch."""

from dataclasses import asdict, replace

import numpy as np

from qiln.graph import ops
from qiln.graph.assemble.parts import Layer
from qiln.graph.assemble.pooled import distance_biases
from qiln.graph.assemble.relative import add_relative_attention
from qiln.info import KvShape
from qiln.models.names import Fused
from qiln.models.spec import AttentionSpec, IndexerSpec, RopeSpec
from qiln.tensor import Tensor


def add_attention(layer: Layer, x: str, spec: AttentionSpec) -> str:
    add, names, q_width = layer.parts.add, layer.names, spec.heads * spec.head_dim
    given = _project(layer, x, spec)
    q, k, v = given["q"], given.get("k"), given.get("k" if spec.v_from_k else "v")
    if spec.relative is not None:
        y = add_relative_attention(layer, q, given["k"], given["v"], spec, spec.relative)
        return layer.linears(y, q_width, spec.out_bias, out=layer.width)[0]
    chosen = _choose_groups(layer, x, spec.indexer, spec.rope) if spec.indexer else None
    q = _positioned(layer, "q", q, spec, spec.heads)
    if spec.query_growth is not None:
        q = add(ops.ScaleByPosition(layer.name("q_scaled"), q, *spec.query_growth))
    if k is not None and v is not None:
        k = _positioned(layer, "k", k, spec, spec.kv_heads)
        v = layer.norm("v_norm", v, spec.v_norm, "", spec.head_dim)
        if spec.causal:
            layer.parts.kv[layer.index] = KvShape(spec.kv_heads, spec.head_dim, spec.window)
    else:
        # Some checkpoints keep the weights that such a layer no longer uses.
        for module in (names.k, names.v, names.k_norm):
            layer.parts.weights.pass_over(f"{layer.module}.{module}")
    owner = layer.index if spec.kv_from is None else spec.kv_from
    attention = ops.Attention(
        out=layer.name("attention"),
        q=q,
        k=k,
        v=v,
        layer=list(layer.parts.kv).index(owner) if spec.causal else 0,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        scale=spec.scale,
        window=spec.window,
        soft_cap=spec.soft_cap,
        alibi=ops.Alibi(**asdict(spec.alibi)) if spec.alibi else None,
        sinks=layer.tensor("sinks", names.sinks, spec.heads) if spec.sinks else None,
        causal=spec.causal,
        two_way_spans=spec.two_way_spans,
        within_segments=spec.within_segments,
        relative_bias=distance_biases(layer.parts, spec) if spec.distance_buckets else None,
        chosen=chosen,
        group=spec.indexer.group if spec.indexer else None,
    )
    y = add(attention)
    if spec.output_gate is not None:
        y = add(ops.Gate(layer.name("attention_gated"), y, given["output_gate"]))
    y = layer.norm("attention_inner_norm", y, spec.inner_norm, names.attention_inner_norm, q_width)
    return layer.linears(y, q_width, spec.out_bias, out=layer.width)[0]


def add_cross_attention(layer: Layer, x: str, spec: AttentionSpec) -> str:
    block, parts = layer.within("cross", layer.names.cross.projections), layer.parts
    width, index = spec.heads * spec.head_dim, len(parts.cross)
    (q,) = block.linears(x, layer.width, spec.qkv_bias, q=width)
    aligned = tuple(head for owner, head in parts.alignment_heads if owner == layer.index) or None
    parts.cross.append(KvShape(spec.heads, spec.head_dim))
    out = block.name("attention")
    y = parts.add(ops.CrossAttention(out, q, index, spec.heads, spec.head_dim, spec.scale, aligned))
    return block.linears(y, width, spec.out_bias, out=layer.width)[0]


def give_cross_kv(layer: Layer, x: str, spec: AttentionSpec) -> None:
    """`layer` is the decoder's, but the ops join the encoder, whose rows are `x`."""
    block, width = layer.within("cross", layer.names.cross.projections), spec.heads * spec.head_dim
    (k,) = block.linears(x, layer.width, spec.qkv_bias and not spec.unbiased_keys, k=width)
    (v,) = block.linears(x, layer.width, spec.qkv_bias, v=width)
    layer.parts.add(ops.GiveKv(block.name("kv"), k, v, spec.heads, spec.head_dim))


def _project(layer: Layer, x: str, spec: AttentionSpec) -> dict[str, str]:
    sizes = {"q": spec.heads * spec.head_dim}
    if spec.kv_from is None:
        sizes |= dict.fromkeys("k" if spec.v_from_k else "kv", spec.kv_heads * spec.head_dim)
    if spec.output_gate == "column":
        sizes["output_gate"] = sizes["q"]
    unbiased = {"k": spec.unbiased_keys, "output_gate": spec.unbiased_gate}
    biased = [part for part in sizes if spec.qkv_bias and not unbiased.get(part)]
    given = dict(zip(sizes, layer.linears(x, layer.width, biased, **sizes), strict=True))
    if spec.qkv_clip is not None:
        bounds = -spec.qkv_clip, spec.qkv_clip
        for part, value in given.items():
            given[part] = layer.parts.add(ops.Adjust(f"{value}_clip", value, bounds=bounds))
    if spec.output_gate == "head":
        part = "output_gate"
        (given[part],) = layer.linears(x, layer.width, False, (part,), output_gate=spec.heads)
    return given


def _choose_groups(layer: Layer, x: str, spec: IndexerSpec, turns: RopeSpec | None) -> str:
    """Each position's key is the mean of the group that would end there, turned as its first."""
    block = layer.within("indexer", (Fused("index_qk_proj", ("q", "k")),), layer.names.indexer)
    parts, size, shape = layer.parts, spec.head_dim, (spec.head_dim, spec.group)
    q, k = block.linears(x, layer.width, False, q=spec.heads * size, k=size)
    if spec.group > 1:
        name = block.name("mean")
        taps = Tensor(
            f"{name}.weight", shape, "float32", lambda: np.full(shape, 1 / spec.group, "f")
        )
        k = parts.add(ops.Convolve(name, k, taps, len(parts.states)))
    q = block.norm("q_norm", q, spec.norm, "q_layernorm", size)
    k = block.norm("k_norm", k, spec.norm, "k_layernorm", size)
    if turns is not None:
        q = parts.add(rope(block.name("q_rope"), q, size, turns))
        k = parts.add(replace(rope(block.name("k_rope"), k, size, turns), shift=1 - spec.group))
    op = ops.ChooseGroups(block.name("chosen"), q, k, len(parts.kv), spec.group, spec.count)
    parts.kv[~layer.index] = KvShape(1, size // 2)
    return parts.add(op)


def _positioned(layer: Layer, part: str, x: str, spec: AttentionSpec, heads: int) -> str:
    size = spec.head_dim * (1 if spec.qk_norm_per_head else heads)
    x = layer.norm(f"{part}_norm", x, spec.qk_norm, getattr(layer.names, f"{part}_norm"), size)
    if spec.rope is None:
        return x
    return layer.parts.add(rope(layer.name(f"{part}_rope"), x, spec.head_dim, spec.rope))


def rope(out: str, x: str, head_dim: int, spec: RopeSpec) -> ops.Rope:
    rotation = ops.Rotation(spec.frequencies, spec.scale)
    long = ops.Rotation(spec.long_frequencies, spec.scale) if spec.long_frequencies else None
    return ops.Rope(
        out, x, head_dim, rotation, spec.interleaved, long, spec.long_beyond, spec.axes, spec.runs
    )
