"""Assembles latent attention. A head's share of the matrix that would expand the latent is used
in two halves: its keys' rows, transposed, on the query, and its values' rows on the result."""

from dataclasses import replace

from qiln.graph import ops
from qiln.graph.assemble.attention import rope
from qiln.graph.assemble.parts import Layer
from qiln.info import KvShape, Site
from qiln.models.names import Fused
from qiln.models.spec import AttentionSpec, LatentSpec
from qiln.tensor import take_matrix, take_rows, transposed


def add_latent_attention(layer: Layer, x: str, spec: AttentionSpec, latent: LatentSpec) -> str:
    assert spec.rope is not None
    add, names, heads = layer.parts.add, layer.names.latent, spec.heads
    projections = (
        Fused(names.narrow_kv, ("kv", "k_rotary")),
        Fused(names.narrow_q, ("q_narrow",)),
        Fused(names.widen_q if latent.query_rank else layer.names.q, ("q", "q_rotary"), heads),
    )
    block, rank = layer.within("latent", projections), spec.head_dim
    kv, k_rotary = block.linears(x, layer.width, spec.qkv_bias, kv=rank, k_rotary=latent.rotary)
    if latent.query_rank:
        (x,) = block.linears(x, layer.width, spec.qkv_bias, q_narrow=latent.query_rank)
        x = block.norm("q_norm", x, latent.norm, names.q_norm, latent.query_rank)
    sizes = {"q": heads * latent.unrotated, "q_rotary": heads * latent.rotary}
    q, q_rotary = block.linears(x, latent.query_rank or layer.width, False, **sizes)
    if spec.query_growth is not None:
        q = add(ops.ScaleByPosition(f"{q}_scaled", q, *spec.query_growth))
        q_rotary = add(ops.ScaleByPosition(f"{q_rotary}_scaled", q_rotary, *spec.query_growth))
    kv = block.norm("kv_norm", kv, latent.norm, names.kv_norm, rank)
    q_rotary = add(rope(block.name("q_rope"), q_rotary, latent.rotary, spec.rope))
    k_rotary = add(rope(block.name("k_rope"), k_rotary, latent.rotary, spec.rope))
    q = _by_head(block, "keys", q, spec, latent)
    index = len(layer.parts.kv)
    layer.parts.kv[layer.index] = KvShape(1, rank, rotary=latent.rotary)
    out = layer.name("attention")
    y = add(ops.LatentAttention(out, q, q_rotary, kv, k_rotary, index, heads, spec.scale))
    y = _by_head(block, "values", y, spec, latent)
    return layer.linears(y, heads * latent.value_dim, spec.out_bias, out=layer.width)[0]


def _by_head(block: Layer, half: str, x: str, spec: AttentionSpec, latent: LatentSpec) -> str:
    parts, names, rank, keys = block.parts, block.names.latent, spec.head_dim, half == "keys"
    module, each = f"{block.module}.{names.widen_kv}", latent.unrotated + latent.value_dim
    stack = f"{block.module}.{names.stacked_keys if keys else names.stacked_values}.weight"
    projections = []
    for head in range(spec.heads):
        start = head * each + (0 if keys else latent.unrotated)
        rows = start, start + (latent.unrotated if keys else latent.value_dim)
        site = Site(block.name(f"{half}.{head}"), module, rank, spec.heads * each, (rows,))
        site = replace(site, graph=parts.graph, transposed=keys)
        if parts.weights.find(stack):
            weight = take_matrix(parts.weights.take(stack, (spec.heads, *site.shape)), head)
        else:
            whole = parts.weights.take(f"{module}.weight", (site.module_outputs, rank))
            weight = take_rows(whole, range(*rows))
            weight = transposed(weight) if keys else weight
        parts.sites.append(site)
        projections.append(ops.Projection(site.name, replace(weight, name=f"{site.name}.weight")))
    return parts.add(ops.LinearByHead(block.name(half), x, tuple(projections)))
