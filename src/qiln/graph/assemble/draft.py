"""Assembles a draft head: from [a token's embedding, the state before it] to the token after."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qiln.errors import CheckpointError, UnsupportedError
from qiln.graph import ops
from qiln.graph.assemble.layer import add_layer
from qiln.graph.assemble.parts import Layer, Parts
from qiln.graph.fields import with_float32_settings
from qiln.graph.weights import Weights
from qiln.info import DRAFT, GraphForm, GraphInfo, KvShape, ModelInfo
from qiln.models import Translation
from qiln.models.spec import NormSpec
from qiln.progress import notice
from qiln.tensor import Tensor


def own_head(
    translation: Translation, tensors: Mapping[str, Tensor], main: Parts, form: GraphForm
) -> list[tuple[GraphInfo, Parts]]:
    """The checkpoint's head, if it has one that fits. The model runs as well without."""
    held = {key: tensor for key, tensor in tensors.items() if translation.is_of_draft_head(key)}
    if not held or form == "cacheless":
        return []
    *_, scores = (op for op in main.ops if isinstance(op, ops.Linear) and op.role == "head")
    head = _Head(translation, Weights(held, translation.names), DRAFT)
    try:
        graph = head.build(scores.projection.weight, form)
    except (CheckpointError, UnsupportedError) as error:
        notice(f"This model will go without its draft head: {error}.")
        return []
    main.weights.account_for(head.weights)
    return [(graph, head)]


def separate_head(
    translation: Translation, tensors: Mapping[str, Tensor], name: str, form: GraphForm
) -> ops.BlockModel:
    """A checkpoint that holds a head, and not the model that it serves."""
    if form == "cacheless":
        raise UnsupportedError(f"{name} is a draft head, which needs a KV cache")
    spec, names = translation.spec, translation.names
    weights = Weights(tensors, names)
    head = _Head(translation, weights, DRAFT)
    shape, untied = (spec.vocab_size, spec.width), f"{names.head}.weight"
    scores = weights.take(f"{head.under_root(names.embedding)}.weight", shape)
    if weights.find(untied):
        scores = weights.take(untied, shape)
    graph = head.build(replace(scores, name="head.weight"), form)
    weights.check_all_taken(0, drop_extra_layers=False)
    parameters = weights.parameters_by_type()
    info = ModelInfo(
        name=name,
        vocab_size=spec.vocab_size,
        trained_context=spec.trained_context,
        max_context=None,
        graphs=(graph,),
        sites=(),
        parameters=parameters.total(),
        weight_type=parameters.most_common(1)[0][0],
        packed_bits=weights.packed_bits(),
    )
    return ops.BlockModel(info, {DRAFT: tuple(map(with_float32_settings, head.ops))})


class _Head(Parts):
    def build(self, scores: Tensor, form: GraphForm) -> GraphInfo:
        spec, names = self.spec.draft, self.names.draft
        assert spec is not None
        served = spec.served_width or self.width
        x = self.add(ops.TakeRows("draft.rows", None, 2 * served))
        if spec.input_norm:
            x = self._norm_each_half(x, spec.input_norm, served)
        x = self.linear("draft.project_in", x, names.project_in, (self.width, 2 * served))
        for index, each in enumerate(spec.layers):
            if spec.borrows_kv and (own := each.attention) and own.kv_from == index:
                self.kv[index] = KvShape(own.kv_heads, own.head_dim, own.window)
            layer = Layer(self, index)
            layer.module = self.under_root(f"{names.layers}.{names.first_layer + index}")
            x = add_layer(layer, x, each)
        x = self.add(ops.SelectRows("draft.selected", x))
        module = self.under_root(names.final_norm)
        state = x = self.norm("draft.final_norm", x, spec.final_norm, module, self.width)
        if names.project_out:
            # Products of one value are fused, and the scores must be the last op alone.
            state = self.add(ops.Adjust("draft.last_state", x))
            shape = served, self.width
            state = self.linear("draft.project_out", state, names.project_out, shape)
        self.add(ops.SideOutput("draft.state", state, "hidden"))
        self.add(ops.Linear("draft.head", x, ops.Projection("draft.head", scores), role="head"))
        self.sites, self.norms = [], []  # adapters leave a head as it is
        return GraphInfo(
            DRAFT,
            ("rows", "rotary_positions"),
            {"logits": self.spec.vocab_size, "hidden": served},
            row_width=2 * served,
            kv=tuple(self.kv.values()),
            form=form,
            rotary_axes=self.rotary_axes(),
            borrows_kv=spec.borrows_kv,
        )

    def _norm_each_half(self, x: str, spec: NormSpec, size: int) -> str:
        names = self.names.draft
        halves = [
            self.weights.take(f"{self.under_root(module)}.weight", (size,))
            for module in (names.embedding_norm, names.state_norm)
        ]
        gains = Tensor(
            "draft.input_gains.weight",
            (2 * size,),
            "float32",
            lambda: np.concatenate([each.as_float32() for each in halves]) + spec.gain_offset,
        )
        x = self.norm("draft.input_norm", x, replace(spec, gain=False), "", size)
        return self.add(ops.Scale("draft.input_gains", x, gains))
