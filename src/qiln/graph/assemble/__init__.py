"""From a ModelSpec and a checkpoint's tensors to block ops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qiln.adapters.fingerprint import fingerprint
from qiln.errors import UnsupportedError
from qiln.graph import ops
from qiln.graph.assemble import draft, pooled
from qiln.graph.assemble.audio import AudioEncoder
from qiln.graph.assemble.encoder import Encoder, under_usual_names
from qiln.graph.assemble.layer import add_layer
from qiln.graph.assemble.logit_score import with_logit_score
from qiln.graph.assemble.parts import Layer, Parts
from qiln.graph.assemble.streams import add_stream_layer, merge_streams
from qiln.graph.assemble.tower import Tower
from qiln.graph.assemble.transducer import Transducer
from qiln.graph.fields import with_float32_settings
from qiln.graph.weights import Weights
from qiln.info import GraphForm, GraphInfo, ModelInfo, Output
from qiln.models import Translation
from qiln.models.speech.spec import TransducerSpec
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
) -> ops.BlockModel:
    """`drop_extra_layers` lets the checkpoint hold more layers than the spec has."""
    spec, encoder = translation.spec, translation.encoder
    if encoder is not None:
        if form == "cacheless" and spec.pooling is None:
            raise UnsupportedError(f"{name} has an encoder, so it needs its KV cache; export one")
        tensors = under_usual_names(tensors, translation)
    if spec.draft and not spec.layers:
        return draft.separate_head(translation, tensors, name, form)
    if spec.pooling is not None:
        if score := spec.pooling.logit_score:
            tensors = with_logit_score(tensors, translation, score)
        tensors = pooled.without_other_heads(tensors, translation)
    weights = Weights(tensors, translation.names)
    audio, graphs = translation.audio, list[tuple[GraphInfo, Parts]]()
    if audio is None or audio.reader == "text":
        graphs = _with_text(translation, tensors, weights, form)
    elif isinstance(audio.reader, TransducerSpec):
        transducer = Transducer(translation, weights)
        graphs.append((transducer.build(audio.reader), transducer))
    if audio is not None:
        hearing = AudioEncoder(translation, audio, weights)
        graphs.append((hearing.build(), hearing))
    weights.check_all_taken(len(spec.layers or (audio.layers if audio else ())), drop_extra_layers)
    parameters = weights.parameters_by_type()
    info = ModelInfo(
        name=name,
        vocab_size=spec.vocab_size,
        trained_context=spec.trained_context,
        max_context=spec.max_context,
        graphs=tuple(declared for declared, _ in graphs),
        module_names=replace(translation.names.modules, transposed=translation.names.transposed),
        norms=tuple(norm for _, parts in graphs for norm in parts.norms),
        sites=tuple(site for _, parts in graphs for site in parts.sites),
        parameters=parameters.total(),
        weight_type=parameters.most_common(1)[0][0],
        packed_bits=weights.packed_bits(),
        stop_ids=tuple(stop_ids),
        pictures=translation.tower.pictures if translation.tower else None,
        no_pictures=translation.no_pictures,
        source=encoder.source if encoder else None,
        speech=encoder.speech if encoder else audio.speech if audio else None,
    )
    if spec.pooling is not None:
        info = pooled.described(info, graphs[0][1])
    rounded = (tuple(map(with_float32_settings, parts.ops)) for _, parts in graphs)
    return ops.BlockModel(
        info, dict(zip((each.name for each in info.graphs), rounded, strict=True))
    )


def _with_text(
    translation: Translation, tensors: Mapping[str, Tensor], weights: Weights, form: GraphForm
) -> list[tuple[GraphInfo, Parts]]:
    """The graph that reads tokens, and its tower, encoder or draft head."""
    spec, encoder = translation.spec, translation.encoder
    model = _Model(translation, weights)
    takes_rows = bool(translation.tower or translation.audio) and spec.pooling is None
    table = model.build(takes_rows)
    outputs: dict[Output, int] = {"logits": spec.vocab_size}
    if encoder is not None and model.alignment_heads:
        outputs["alignment"] = len(model.alignment_heads) * encoder.spec.trained_context
    graph = GraphInfo(
        "decoder",
        model.inputs(),
        outputs,
        row_width=spec.width * (1 + spec.deepstack) if takes_rows else 0,
        kv=tuple(model.kv.values()),
        states=tuple(model.states),
        form=form,
        rotary_axes=model.rotary_axes(),
        cross=tuple(model.cross),
    )
    graphs: list[tuple[GraphInfo, Parts]] = [(graph, model)]
    if translation.tower is not None:
        tower = Tower(translation, translation.tower, weights)
        graphs.append((tower.build(), tower))
    if encoder is not None:
        half = Encoder(translation, encoder, weights)
        graphs.append((half.build(table), half))
    return [*graphs, *draft.own_head(translation, tensors, model, form)]


class _Model(Parts):
    def build(self, takes_rows: bool) -> Tensor:
        """Returns the embedding."""
        table, head = self._table_and_head()
        table_print = fingerprint(table)
        x = self._embed(table, table_print)
        x = embedded = self.add(ops.TakeRows("spans", x, self.width)) if takes_rows else x
        x = pooled.finish_embedding(self, x)
        if streams := self.spec.streams:
            x = self.add(ops.Repeat("streams", x, streams.count))
        for index, layer in enumerate(self.spec.layers):
            own = Layer(self, index)
            x = (
                add_stream_layer(own, x, layer, streams)
                if streams
                else add_layer(own, x, layer, embedded)
            )
            if index < self.spec.deepstack:
                x = self.add(ops.TakeRows(f"layers.{index}.deepstack", x, self.width, index + 1))
        if pooling := self.spec.pooling:
            pooled.add_output(self, self._last_state(x), pooling)
        else:
            x = self._last_state(self.add(ops.SelectRows("selected", x)))
            self._logits(x, head, table_print if head is table else fingerprint(head))
        return table

    def _table_and_head(self) -> tuple[Tensor, Tensor]:
        shape = self.spec.vocab_size, self.spec.embedding.width
        table_key = f"{self.under_root(self.names.embedding)}.weight"
        head_key = f"{self._head_module()}.weight"
        has_head = self.weights.find(head_key) is not None
        if self.spec.head.tied and has_head and self.weights.find(table_key) is None:
            table_key, has_head = head_key, False  # a saver may keep either of two tied tensors
        table = replace(self.weights.take(table_key, shape), name="embed.weight")
        if self.spec.pooling:  # nothing scores the vocabulary
            return table, table
        if self.spec.head.tied:
            if not has_head or self.weights.drop_if_equal(head_key, table):
                return table, table
            notice(f"{head_key} differs from the embedding, so it is used, and they are not tied")
        return table, replace(self.weights.take(head_key, shape), name="head.weight")

    def _head_module(self) -> str:
        """transformers renames every head to lm_head as it loads a model."""
        return self.names.head if self.weights.has(f"{self.names.head}.weight") else "lm_head"

    def _embed(self, table: Tensor, table_print: str) -> str:
        x, shape = self.embed(table, table_print), (self.spec.width, table.shape[1])
        return self.add_positions(self._resize("project_in", x, self.names.project_in, shape))

    def _resize(self, out: str, x: str, module: str, shape: tuple[int, int]) -> str:
        return x if shape[0] == shape[1] else self.linear(out, x, module, shape)

    def _last_state(self, x: str) -> str:
        spec = self.spec
        if spec.streams:
            x = merge_streams(self, x, spec.streams)
        module = self.under_root(self.names.final_norm)
        x = self.norm("final_norm", x, spec.final_norm, module, spec.width)
        shape = spec.embedding.width, spec.width
        return self._resize("project_out", x, self.names.project_out, shape)

    def _logits(self, x: str, weight: Tensor, weight_print: str) -> None:
        head = self.spec.head
        projection = self.projection("head", self._head_module(), weight, head.bias)
        if projection.bias is not None:  # PEFT saves that too, beside an adapter of the head
            weight_print += f" {fingerprint(projection.bias)}"
        self.sites[-1] = replace(self.sites[-1], fingerprint=weight_print)
        x = self.add(ops.Linear("head", x, replace(projection, weight=weight), role="head"))
        if head.scale != 1 or head.soft_cap is not None:
            self.add(ops.Adjust("head_adjusted", x, head.scale, soft_cap=head.soft_cap))
