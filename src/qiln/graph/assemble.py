"""From a ModelSpec and a checkpoint's tensors to block ops."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from operator import itemgetter
from typing import Literal

from qiln.checkpoint.adapter_fingerprint import fingerprint
from qiln.graph import ops
from qiln.graph.fields import with_float32_settings
from qiln.graph.weights import Rows, Weights, derived, pick_rows, transposed
from qiln.info import GraphForm, KvShape, ModelInfo
from qiln.lora import Site
from qiln.models import Translation
from qiln.models.names import Fused, NormNames
from qiln.models.spec import (
    AttentionSpec,
    BranchNorms,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RopeSpec,
)
from qiln.progress import notice
from qiln.tensor import Tensor


def assemble(
    translation: Translation,
    tensors: Mapping[str, Tensor],
    *,
    name: str,
    form: GraphForm,
    stop_ids: Sequence[int] = (),
    drop_extra_layers: bool = False,
) -> ops.BlockGraph:
    """`drop_extra_layers` lets the checkpoint hold more layers than the spec has."""
    spec = translation.spec
    weights = Weights(tensors, translation.names)
    model = _Model(translation, weights)
    model.build()
    weights.check_all_taken(len(spec.layers), drop_extra_layers)
    parameters = weights.parameters_by_type()
    info = ModelInfo(
        name=name,
        vocab_size=spec.vocab_size,
        trained_context=spec.trained_context,
        max_context=spec.max_context,
        kv=tuple(KvShape(each.attention.kv_heads, each.attention.head_dim) for each in spec.layers),
        sites=tuple(model.sites),
        parameters=parameters.total(),
        weight_type=parameters.most_common(1)[0][0],
        form=form,
        stop_ids=tuple(stop_ids),
    )
    return ops.BlockGraph(info, tuple(map(with_float32_settings, model.ops)))


class _Model:
    """Methods that add an op return the name of its value. A site has the name of its op."""

    def __init__(self, translation: Translation, weights: Weights) -> None:
        self.spec = translation.spec
        self.names = translation.names
        self.weights = weights
        self.ops: list[ops.Op] = []
        self.sites: list[Site] = []

    def build(self) -> None:
        table, head = self._table_and_head()
        table_print = fingerprint(table)
        x = self._embed(table, table_print)
        for index, layer in enumerate(self.spec.layers):
            x = _Layer(self, index, layer).build(x)
        x = self.add(ops.SelectRows("rows", x))
        self._logits(x, head, table_print if head is table else fingerprint(head))

    def add(self, op: ops.Op) -> str:
        self.ops.append(op)
        return op.out

    def under_root(self, module: str) -> str:
        return f"{self.names.root}.{module}"

    def norm(self, out: str, x: str, spec: NormSpec | None, module: str, size: int) -> str:
        if spec is None:
            return x
        gain, bias = (
            replace(self.weights.take(f"{module}.{kind}", (size,)), name=f"{out}.{kind}")
            if wanted
            else None
            for kind, wanted in (("weight", spec.gain), ("bias", spec.bias))
        )
        return self.add(ops.Norm(out, x, spec.kind, size, spec.eps, gain, bias, spec.gain_offset))

    def projection(
        self, site: str, module: str, weight: Tensor, bias: bool = False, rows: Rows | None = None
    ) -> ops.Projection:
        """Makes a site of some `rows` of a module, whose whole `weight` is given."""
        outputs, inputs = weight.shape
        rows = rows or ((0, outputs),)
        self.sites.append(Site(site, module, inputs, outputs, rows))
        offsets = None
        if bias:
            offsets = self.weights.take(f"{module}.bias", (outputs,))
            offsets = replace(pick_rows(offsets, rows), name=f"{site}.bias")
        return ops.Projection(
            site, replace(pick_rows(weight, rows), name=f"{site}.weight"), offsets
        )

    def _table_and_head(self) -> tuple[Tensor, Tensor]:
        shape = self.spec.vocab_size, self.spec.embedding.width
        table_key = f"{self.under_root(self.names.embedding)}.weight"
        head_key = f"{self._head_module()}.weight"
        has_head = self.weights.find(head_key) is not None
        if self.spec.head.tied and has_head and self.weights.find(table_key) is None:
            table_key, has_head = head_key, False  # a saver may keep either of two tied tensors
        table = replace(self.weights.take(table_key, shape), name="embed.weight")
        if self.spec.head.tied:
            if not has_head or self.weights.drop_if_equal(head_key, table):
                return table, table
            notice(f"{head_key} differs from the embedding, so it is used, and they are not tied")
        return table, replace(self.weights.take(head_key, shape), name="head.weight")

    def _head_module(self) -> str:
        """transformers renames every head to lm_head as it loads a model."""
        return "lm_head" if self.weights.find("lm_head.weight") else self.names.head

    def _embed(self, table: Tensor, table_print: str) -> str:
        embedding, (vocab, width) = self.spec.embedding, table.shape
        module = self.under_root(self.names.embedding)
        site = Site("embed", module, vocab, width, ((0, width),), embedding=True)
        self.sites.append(replace(site, fingerprint=table_print))
        x = self.add(ops.Embed("embed", "embed", table, embedding.scale))
        x = self._resize("project_in", x, self.names.project_in, (self.spec.width, width))
        if embedding.positions is None:
            return x
        shape = embedding.positions + embedding.position_offset, self.spec.width
        positions = self.weights.take(f"{self.under_root(self.names.positions)}.weight", shape)
        positions = replace(positions, name="positions.weight")
        return self.add(ops.AddPositions("positions", x, positions, embedding.position_offset))

    def _resize(self, out: str, x: str, module: str, shape: tuple[int, int]) -> str:
        if shape[0] == shape[1]:
            return x
        module = self.under_root(module)
        weight = self.weights.take(f"{module}.weight", shape)
        return self.add(ops.Linear(out, x, self.projection(out, module, weight)))

    def _logits(self, x: str, weight: Tensor, weight_print: str) -> None:
        spec, head = self.spec, self.spec.head
        module = self.under_root(self.names.final_norm)
        x = self.norm("final_norm", x, spec.final_norm, module, spec.width)
        x = self._resize("project_out", x, self.names.project_out, (weight.shape[1], spec.width))
        projection = self.projection("head", self._head_module(), weight, head.bias)
        if projection.bias is not None:  # PEFT saves that too, beside an adapter of the head
            weight_print += f" {fingerprint(projection.bias)}"
        self.sites[-1] = replace(self.sites[-1], fingerprint=weight_print)
        x = self.add(ops.Linear("head", x, replace(projection, weight=weight), role="head"))
        if head.scale != 1 or head.soft_cap is not None:
            self.add(ops.Adjust("head_adjusted", x, head.scale, soft_cap=head.soft_cap))


class _Layer:
    def __init__(self, model: _Model, index: int, spec: LayerSpec) -> None:
        self.model = model
        self.names = model.names
        self.width = model.spec.width
        self.index = index
        self.spec = spec
        self.prefix = f"layers.{index}"
        self.module = model.under_root(f"{self.names.layers}.{index}")

    def build(self, x: str) -> str:
        spec, names = self.spec, self.names
        normed = self._norm(
            "attention_norm", x, spec.attention_norms.on_input, names.attention_norms.on_input
        )
        branch = self._attention(normed, spec.attention)
        total = self._join("attention", x, branch, spec.attention_norms, names.attention_norms)
        if not spec.parallel or spec.mlp_norms.on_input is not None:
            source = x if spec.parallel else total
            normed = self._norm(
                "mlp_norm", source, spec.mlp_norms.on_input, names.mlp_norms.on_input
            )
        if isinstance(spec.mlp, ExpertsSpec):
            branch = self._experts(normed, spec.mlp)
        else:
            branch = self._mlp(normed, spec.mlp)
        return self._join("mlp", total, branch, spec.mlp_norms, names.mlp_norms)

    def _name(self, part: str) -> str:
        return f"{self.prefix}.{part}"

    def _norm(self, part: str, x: str, spec: NormSpec | None, module: str, size: int = 0) -> str:
        module = f"{self.module}.{module}"
        return self.model.norm(self._name(part), x, spec, module, size or self.width)

    def _join(self, part: str, x: str, branch: str, norms: BranchNorms, names: NormNames) -> str:
        branch = self._norm(f"{part}_output_norm", branch, norms.on_output, names.on_output)
        residual = ops.AddResidual(self._name(f"{part}_sum"), x, branch, self.spec.residual_scale)
        return self._norm(f"{part}_sum_norm", self.model.add(residual), norms.on_sum, names.on_sum)

    def _linears(self, x: str, inputs: int, bias: bool, **outputs: int) -> list[str]:
        """Adds projections of one input. They are named as in WeightNames, and may be fused."""
        values = []
        for part, count in outputs.items():
            alone = Fused(getattr(self.names, part), (part,))
            fused = next((fused for fused in self.names.fused if part in fused.parts), alone)
            module, total = f"{self.module}.{fused.module}", sum(outputs[p] for p in fused.parts)
            if self.names.transposed:
                weight = transposed(self.model.weights.take(f"{module}.weight", (inputs, total)))
            else:
                weight = self.model.weights.take(f"{module}.weight", (total, inputs))
            before = sum(outputs[p] for p in fused.parts[: fused.parts.index(part)])
            starts = range(before // fused.groups, total, total // fused.groups)
            rows = tuple((start, start + count // fused.groups) for start in starts)
            projection = self.model.projection(self._name(part), module, weight, bias, rows)
            values.append(self.model.add(ops.Linear(projection.site, x, projection)))
        return values

    def _attention(self, x: str, spec: AttentionSpec) -> str:
        q_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        q, k, v = self._linears(x, self.width, spec.qkv_bias, q=q_width, k=kv_width, v=kv_width)
        if spec.qkv_clip is not None:
            bounds = -spec.qkv_clip, spec.qkv_clip
            q, k, v = (self.model.add(ops.Adjust(f"{x}_clip", x, bounds=bounds)) for x in (q, k, v))
        per_head = spec.head_dim if spec.qk_norm_per_head else None
        q = self._norm("q_norm", q, spec.qk_norm, self.names.q_norm, per_head or q_width)
        k = self._norm("k_norm", k, spec.qk_norm, self.names.k_norm, per_head or kv_width)
        if spec.rope is not None:
            q = self.model.add(_rope(self._name("q_rope"), q, spec.head_dim, spec.rope))
            k = self.model.add(_rope(self._name("k_rope"), k, spec.head_dim, spec.rope))
        alibi = ops.Alibi(**asdict(spec.alibi)) if spec.alibi else None
        attention = ops.Attention(
            out=self._name("attention"),
            q=q,
            k=k,
            v=v,
            layer=self.index,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            scale=spec.scale,
            window=spec.window,
            soft_cap=spec.soft_cap,
            alibi=alibi,
        )
        return self._linears(self.model.add(attention), q_width, spec.out_bias, out=self.width)[0]

    def _mlp(self, x: str, spec: MlpSpec) -> str:
        out = self._name("activated")
        if spec.gated:
            gate, up = self._linears(x, self.width, spec.bias, gate=spec.width, up=spec.width)
            activate = ops.Activate(out, gate, spec.activation, factor=up)
        else:
            (up,) = self._linears(x, self.width, spec.bias, up=spec.width)
            activate = ops.Activate(out, up, spec.activation)
        return self._linears(self.model.add(activate), spec.width, spec.bias, down=self.width)[0]

    def _experts(self, x: str, spec: ExpertsSpec) -> str:
        # In memory, and in files saved so, transformers stacks the experts, under "mlp".
        stacked = self.model.weights.find(f"{self.module}.mlp.experts.down_proj") is not None
        block = f"{self.module}.{self.names.experts.block}"
        router_key = f"{self.module}.mlp.gate.weight" if stacked else f"{block}.gate.weight"
        weight = self.model.weights.take(router_key, (spec.count, self.width))
        router = self.model.projection(self._name("router"), f"{block}.gate", weight)
        scores = self.model.add(ops.Linear(router.site, x, router, role="router"))

        def projection(index: int, part: Literal["gate", "up", "down"]) -> ops.Projection:
            module = f"{block}.experts.{index}.{getattr(self.names.experts, part)}"
            shape = (self.width, spec.width) if part == "down" else (spec.width, self.width)
            if stacked:
                weight = self._unstacked(spec, index, part, shape)
            else:
                weight = self.model.weights.take(f"{module}.weight", shape)
            return self.model.projection(self._name(f"experts.{index}.{part}"), module, weight)

        experts = tuple(
            ops.Expert(
                projection(index, "gate"), projection(index, "up"), projection(index, "down")
            )
            for index in range(spec.count)
        )
        out = self._name("experts")
        return self.model.add(
            ops.Experts(out, x, scores, experts, spec.top_k, spec.activation, spec.renormalize)
        )

    def _unstacked(
        self, spec: ExpertsSpec, index: int, part: str, shape: tuple[int, int]
    ) -> Tensor:
        rows, inputs = shape
        name, shares = ("down_proj", 1) if part == "down" else ("gate_up_proj", 2)
        key = f"{self.module}.mlp.experts.{name}"
        stack = self.model.weights.take(key, (spec.count, shares * rows, inputs))
        start = rows if part == "up" else 0
        return derived(stack, shape, itemgetter((index, slice(start, start + rows))))


def _rope(out: str, x: str, head_dim: int, spec: RopeSpec) -> ops.Rope:
    rotation = ops.Rotation(spec.frequencies, spec.scale)
    long = ops.Rotation(spec.long_frequencies, spec.scale) if spec.long_frequencies else None
    return ops.Rope(out, x, head_dim, rotation, spec.interleaved, long, spec.long_beyond)
