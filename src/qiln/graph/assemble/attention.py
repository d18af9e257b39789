"""Assembles an attention branch."""

from dataclasses import asdict

from qiln.graph import ops
from qiln.graph.assemble.parts import Layer
from qiln.models.spec import AttentionSpec, RopeSpec


def add_attention(layer: Layer, x: str, spec: AttentionSpec) -> str:
    q_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    q, k, v = layer.linears(x, layer.width, spec.qkv_bias, q=q_width, k=kv_width, v=kv_width)
    if spec.qkv_clip is not None:
        bounds = -spec.qkv_clip, spec.qkv_clip
        q, k, v = (layer.parts.add(ops.Adjust(f"{x}_clip", x, bounds=bounds)) for x in (q, k, v))
    per_head = spec.head_dim if spec.qk_norm_per_head else None
    q = layer.norm("q_norm", q, spec.qk_norm, layer.names.q_norm, per_head or q_width)
    k = layer.norm("k_norm", k, spec.qk_norm, layer.names.k_norm, per_head or kv_width)
    if spec.rope is not None:
        q = layer.parts.add(_rope(layer.name("q_rope"), q, spec.head_dim, spec.rope))
        k = layer.parts.add(_rope(layer.name("k_rope"), k, spec.head_dim, spec.rope))
    alibi = ops.Alibi(**asdict(spec.alibi)) if spec.alibi else None
    attention = ops.Attention(
        out=layer.name("attention"),
        q=q,
        k=k,
        v=v,
        layer=layer.index,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        scale=spec.scale,
        window=spec.window,
        soft_cap=spec.soft_cap,
        alibi=alibi,
    )
    return layer.linears(layer.parts.add(attention), q_width, spec.out_bias, out=layer.width)[0]


def _rope(out: str, x: str, head_dim: int, spec: RopeSpec) -> ops.Rope:
    rotation = ops.Rotation(spec.frequencies, spec.scale)
    long = ops.Rotation(spec.long_frequencies, spec.scale) if spec.long_frequencies else None
    return ops.Rope(out, x, head_dim, rotation, spec.interleaved, long, spec.long_beyond)
