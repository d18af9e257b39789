"""DeBERTa v2 and v3: BERT, with vectors for the distances between tokens."""

from dataclasses import replace
from math import ceil, log

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.families import bert
from qiln.models.names import RelativeNames
from qiln.models.parts import Described
from qiln.models.spec import DenseSpec, PoolingSpec, RelativeSpec

_NAMES = replace(
    bert.BERT_NAMES,
    root="deberta",
    q="attention.self.query_proj",
    k="attention.self.key_proj",
    v="attention.self.value_proj",
    relative=RelativeNames(
        table="encoder.rel_embeddings",
        table_norm="encoder.LayerNorm",
        keys="attention.self.pos_key_proj",
        queries="attention.self.pos_query_proj",
    ),
    other_heads=("pooler", "cls", "classifier", "lm_predictions", "mask_predictions"),
)


def deberta_v2(config: Config) -> Described:
    parts.set_sizes(config, vocab=128100, width=1536, layers=24, heads=24, context=512)
    config.set_defaults(intermediate_size=6144, hidden_act="gelu", pooler_hidden_act="gelu")
    config.set_defaults(layer_norm_eps=1e-7, type_vocab_size=0, position_biased_input=True)
    width, norm = config.size("hidden_size"), parts.layer_norm(config, "layer_norm_eps")
    attention, terms = parts.even_heads(config, bias=True), _listed(config, "pos_att_type")
    config.require("attention_head_size", attention.head_dim)
    config.require("embedding_size", width)
    config.require("conv_kernel_size", 0)
    keys, queries = "c2p" in terms, "p2c" in terms
    attention = replace(attention, scale=(attention.head_dim * (1 + keys + queries)) ** -0.5)
    if config.flag("relative_attention"):
        rows, buckets = _buckets(config)
        relative = RelativeSpec(
            reach=len(buckets) // 2,
            rows=rows,
            buckets=buckets,
            norm=norm if "layer_norm" in _listed(config, "norm_rel_ebd") else None,
            keys=keys,
            queries=queries,
            shared=config.flag("share_att_key"),
            bias=True,
        )
        attention = replace(attention, relative=relative)
    layer = bert.post_norm_layer(attention, parts.mlp(config, gated=False, bias=True), norm)
    is_tanh = config.get("pooler_hidden_act") == "tanh"
    activation = "tanh" if is_tanh else config.choice("pooler_hidden_act", parts.ACTIVATIONS)
    pooling = PoolingSpec("first", (DenseSpec("pooler.dense", width, True, activation),))
    spec = bert.encoder(config, layer, norm, pooling, config.size("type_vocab_size", least=0))
    if config.flag("position_biased_input"):
        return bert.with_learned_positions(spec), _NAMES
    # Checkpoints keep what only their pretraining's last layers read.
    unused = "position_embeddings.weight", "position_embeddings._weight", "word_embeddings._weight"
    return spec, replace(_NAMES, buffers=(*_NAMES.buffers, *unused))


def _listed(config: Config, key: str) -> list[str]:
    given = config.get(key)
    words = given.lower().split("|") if isinstance(given, str) else config.sequence(key) or ()
    return [str(word).strip() for word in words]


def _buckets(config: Config) -> tuple[int, tuple[int, ...]]:
    """The table's rows, and each distance's. Beyond half of the buckets, they widen."""
    config.set_defaults(position_buckets=-1, max_relative_positions=-1)
    count = config.size("position_buckets", least=-1, most=2**14)
    longest = config.size("max_relative_positions", least=-1, most=2**14)
    longest = longest if longest > 0 else config.size("max_position_embeddings", most=2**14)
    span, exact = (count, count // 2) if count > 0 else (longest, longest)
    if count > 0 and not 1 < exact < longest - 1:
        config.refuse("position_buckets", f"it must be from 4 to {2 * longest - 3}")

    def size(distance: int) -> int:
        if distance <= exact:
            return distance
        return exact + ceil(log(distance / exact) / log((longest - 1) / exact) * (exact - 1))

    sizes = [0]
    while sizes[-1] < span and len(sizes) <= 2**15:
        sizes.append(size(len(sizes)))
    signed = (*(-each for each in sizes[:0:-1]), *sizes)
    return 2 * span, tuple(min(max(span + each, 0), 2 * span - 1) for each in signed)
