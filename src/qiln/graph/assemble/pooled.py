"""Assembles what embedders and classifiers have before their layers, and after them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qiln.graph import ops
from qiln.graph.assemble.parts import Parts
from qiln.graph.weights import derived
from qiln.info import Input, ModelInfo, Site
from qiln.models import Translation
from qiln.models.spec import AttentionSpec, DenseSpec, PoolingSpec
from qiln.progress import notice
from qiln.tensor import Tensor


def without_other_heads(
    tensors: Mapping[str, Tensor], translation: Translation
) -> dict[str, Tensor]:
    """Leaves out the heads that the checkpoint has for other tasks, such as masked words."""
    names, pooling = translation.names, translation.spec.pooling
    assert pooling is not None
    canonical = names.modules.canonical
    dense = [step for step in pooling.steps if isinstance(step, DenseSpec)]
    used = [module for step in dense for module in (step.module, step.residual) if module]
    used += [names.head] * bool(pooling.info.labels)
    used += [names.dense_norm] * any(step.norm for step in dense)
    kept, spare = {}, set()
    for key, tensor in tensors.items():
        path = canonical(key)
        owner = path.partition(".")[0]
        is_head = owner in names.other_heads or owner.endswith(("_Dense", "_LayerNorm"))
        if is_head and path.rpartition(".")[0] not in map(canonical, used):
            spare.add(owner)
        else:
            kept[key] = tensor
    if spare:
        notice(f"Passing over the heads of other tasks: {', '.join(sorted(spare))}.")
    return kept


def finish_embedding(parts: Parts, x: str) -> str:
    embedding, names, width = parts.spec.embedding, parts.names, parts.spec.width
    if count := embedding.token_types:
        table = parts.weights.take(f"{parts.under_root(names.token_types)}.weight", (count, width))
        table = derived(table, (2, width), lambda rows: rows[[0, min(1, count - 1)]])
        x = parts.add(ops.AddTokenTypes("typed", x, replace(table, name="token_types.weight")))
    module = parts.under_root(names.embedding_norm)
    return parts.norm(f"{parts.prefix}embed_norm", x, embedding.norm, module, width)


def distance_biases(parts: Parts, spec: AttentionSpec) -> Tensor:
    """Spreads T5's buckets, which widen with the distance, to one bias for each distance."""
    if parts.distance_biases is None:
        key = f"{parts.under_root(parts.names.distance_biases)}.weight"
        table = parts.weights.take(key, (spec.distance_buckets, spec.heads))
        # Causal attention spends all its buckets on the keys behind.
        half, farthest = spec.distance_buckets // (1 if spec.causal else 2), spec.farthest_bucket
        exact, ahead = half // 2, np.arange(-farthest, farthest + 1)
        size = np.abs(ahead)
        share = np.log2(np.maximum(size, exact) / exact) / np.log2(farthest / exact)
        wide = np.minimum(exact + (share * (half - exact)).astype(int), half - 1)
        buckets = np.where(size < exact, size, wide) + half * (ahead > 0) * (not spec.causal)
        spread = derived(table, (spec.heads, len(ahead)), lambda rows: rows[buckets].T.copy())
        parts.distance_biases = replace(spread, name=f"{parts.prefix}distance_biases.weight")
    return parts.distance_biases


def add_output(parts: Parts, x: str, spec: PoolingSpec) -> None:
    x, width = parts.add(ops.Pool("pool", x, spec.kind)), parts.spec.embedding.width
    for index, step in enumerate(spec.steps):
        if isinstance(step, DenseSpec):
            x, width = _dense(parts, f"dense.{index}", x, width, step), step.width
        else:
            x = parts.add(ops.UnitLength(f"unit.{index}", x))
    if labels := len(spec.info.labels):
        _linear(parts, "head", x, parts.names.head, (labels, width), parts.spec.head.bias)


def described(info: ModelInfo, parts: Parts) -> ModelInfo:
    spec = parts.spec.pooling
    assert spec is not None
    widths = [step.width for step in spec.steps if isinstance(step, DenseSpec)]
    weights = ((site, parts.weights.find(f"{site.module}.weight")) for site in _after_pool(parts))
    looks_ahead = any(x.attention and not x.attention.causal for x in parts.spec.layers)
    inputs: dict[Input, bool] = {
        "input_ids": True,
        "token_type_ids": spec.info.token_types,
        "pool_from": spec.info.skips_prompt,
    }
    width = len(spec.info.labels) or [parts.spec.embedding.width, *widths][-1]
    graph = replace(
        info.main,
        name=info.main.name if info.source else "encoder",
        inputs=tuple(name for name, taken in inputs.items() if taken),
        outputs={"hidden" if spec.kind == "none" else "pooled": width},
        whole_inputs=looks_ahead or spec.kind not in ("last", "none"),
        form="cacheless",
    )
    return replace(
        info,
        graphs=(graph, *info.graphs[1:]),
        pooling=replace(spec.info, untrained=tuple(s.name for s, found in weights if not found)),
    )


def _after_pool(parts: Parts) -> list[Site]:
    return [site for site in parts.sites if site.name.partition(".")[0] in ("dense", "head")]


def _dense(parts: Parts, out: str, x: str, inputs: int, spec: DenseSpec) -> str:
    shape = spec.width, inputs
    y = _linear(parts, out, x, spec.module, shape, spec.bias)
    if spec.activation == "tanh":
        y = parts.add(ops.Tanh(f"{out}.activated", y))
    elif spec.activation is not None:
        y = parts.add(ops.Activate(f"{out}.activated", y, spec.activation))
    y = parts.norm(f"{out}.norm", y, spec.norm, parts.names.dense_norm, spec.width)
    if spec.residual is None:
        return y
    if spec.width != inputs:
        x = _linear(parts, f"{out}.residual", x, spec.residual, shape, bias=False)
    return parts.add(ops.AddResidual(f"{out}.sum", y, x))


def _linear(parts: Parts, out: str, x: str, module: str, shape: tuple[int, int], bias: bool) -> str:
    """These meet one row for a whole text, so, like routers, they cost little to keep unrounded."""
    assert parts.spec.pooling is not None
    key = f"{module}.weight"
    if parts.spec.pooling.from_adapters and parts.weights.find(key) is None:
        blank = Tensor(key, shape, "float32", lambda: np.zeros(shape, np.float32))
        projection = parts.projection(out, module, blank)
    else:
        projection = parts.projection(out, module, parts.weights.take(key, shape), bias)
    return parts.add(ops.Linear(out, x, projection, role="router"))
