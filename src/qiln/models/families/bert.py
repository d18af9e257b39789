"""The encoders: BERT, and its descendants. Every token sees every other."""

from collections.abc import Iterable
from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import Fused, NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import read_layer_rope, read_rope
from qiln.models.spec import (
    AttentionSpec,
    BranchNorms,
    DenseSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    PoolingSpec,
)

_MPNET_BUCKETS, _MPNET_PADDING = 32, 1  # transformers fixes both, whatever the config says

BERT_NAMES = WeightNames(
    root="bert",
    head="classifier",
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    layers="encoder.layer",
    attention_norms=NormNames(on_sum="attention.output.LayerNorm"),
    q="attention.self.query",
    k="attention.self.key",
    v="attention.self.value",
    out="attention.output.dense",
    mlp_norms=NormNames(on_sum="output.LayerNorm"),
    up="intermediate.dense",
    down="output.dense",
    buffers=("embeddings.position_ids", "embeddings.token_type_ids"),
    modules=ModuleNames(
        ((".LayerNorm.gamma.", ".LayerNorm.weight."), (".LayerNorm.beta.", ".LayerNorm.bias."))
    ),
    other_heads=("pooler", "cls", "lm_head", "classifier"),
)


def bert(config: Config) -> Described:
    _set_defaults(config, vocab=30522)
    return with_learned_positions(_bert(config, "bert.pooler.dense")), BERT_NAMES


def roberta(config: Config) -> Described:
    _set_defaults(config, vocab=50265)
    config.set_defaults(pad_token_id=1)
    spec = _bert(config, "classifier.dense")
    padding = config.size("pad_token_id", least=0, most=spec.trained_context - 2)
    names = replace(BERT_NAMES, root="roberta", head="classifier.out_proj")
    return with_learned_positions(spec, padding), names


def xlm_roberta(config: Config) -> Described:
    config.set_if_null("vocab_size", 30522)
    return roberta(config)


def mpnet(config: Config) -> Described:
    _set_defaults(config, vocab=30527)
    config.require("relative_attention_num_buckets", _MPNET_BUCKETS)
    config.size("max_position_embeddings", least=_MPNET_PADDING + 2)
    spec = _bert(config, "classifier.dense", token_types=False)
    buckets = {"distance_buckets": _MPNET_BUCKETS, "farthest_bucket": 128}
    layers = (parts.with_attention(each, **buckets) for each in spec.layers)
    names = replace(
        BERT_NAMES,
        root="mpnet",
        head="classifier.out_proj",
        distance_biases="encoder.relative_attention_bias",
        attention_norms=NormNames(on_sum="attention.LayerNorm"),
        q="attention.attn.q",
        k="attention.attn.k",
        v="attention.attn.v",
        out="attention.attn.o",
    )
    return with_learned_positions(replace(spec, layers=tuple(layers)), _MPNET_PADDING), names


def distilbert(config: Config) -> Described:
    _set_defaults(config, vocab=30522)
    config.set_defaults(num_hidden_layers=6)
    config.set_spellings(
        hidden_size=("hidden_size", "dim"),
        num_hidden_layers=("num_hidden_layers", "n_layers"),
        num_attention_heads=("num_attention_heads", "n_heads"),
        intermediate_size=("hidden_dim",),
        hidden_act=("activation",),
    )
    norm, mlp = NormSpec("layer", 1e-12, bias=True), parts.mlp(config, gated=False, bias=True)
    layer = post_norm_layer(parts.even_heads(config, bias=True), mlp, norm)
    dense = DenseSpec("pre_classifier", config.size("hidden_size"), activation="relu")
    spec = encoder(config, layer, norm, PoolingSpec("first", (dense,)))
    names = replace(
        BERT_NAMES,
        root="distilbert",
        layers="transformer.layer",
        attention_norms=NormNames(on_sum="sa_layer_norm"),
        q="attention.q_lin",
        k="attention.k_lin",
        v="attention.v_lin",
        out="attention.out_lin",
        mlp_norms=NormNames(on_sum="output_layer_norm"),
        up="ffn.lin1",
        down="ffn.lin2",
        other_heads=(
            *("vocab_transform", "vocab_layer_norm", "vocab_projector"),
            *("pre_classifier", "classifier"),
        ),
    )
    return with_learned_positions(spec), names


def nomic_bert(config: Config) -> Described:
    """It began as code in its checkpoints, whose configs still have that code's settings."""
    _set_defaults(config, vocab=30528)
    config.set_defaults(max_position_embeddings=2048, hidden_act="silu", rope_theta=1e3)
    config.set_spellings(
        hidden_size=("hidden_size", "n_embd"),
        num_hidden_layers=("num_hidden_layers", "n_layer"),
        num_attention_heads=("num_attention_heads", "n_head"),
        intermediate_size=("intermediate_size", "n_inner"),
        layer_norm_eps=("layer_norm_eps", "layer_norm_epsilon"),
        rope_theta=("rope_theta", "rotary_emb_base"),
    )
    for flag in ("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"):
        config.require(flag, False)
    for flag in ("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "moe_every_n_layers"):
        config.require(flag, False)
    config.require("activation_function", "swiglu")
    config.require("rotary_emb_fraction", 1)
    config.require("rotary_emb_scale_base")
    attention = parts.grouped_heads(config)
    rope = read_rope(config, attention.head_dim)
    if config.get("rotary_scaling_factor") is not None:  # beyond this, that code rescales RoPE
        rope = replace(rope, max_context=config.optional_size("max_trained_positions") or 2048)
    attention = replace(attention, rope=rope)
    norm = parts.layer_norm(config, "layer_norm_eps")
    layer = post_norm_layer(attention, parts.mlp(config), norm)
    pooling = _tanh_pooler(config, "nomic_bert.pooler.dense")
    names = replace(
        BERT_NAMES,
        root="nomic_bert",
        embedding_norm="emb_ln",
        layers="encoder.layers",
        attention_norms=NormNames(on_sum="norm1"),
        fused=(Fused("attn.Wqkv"),),
        out="attn.out_proj",
        mlp_norms=NormNames(on_sum="norm2"),
        gate="mlp.fc12",
        up="mlp.fc11",
        down="mlp.fc2",
        modules=ModuleNames(_NOMIC_RENAMES),
    )
    return encoder(config, layer, norm, pooling, config.size("type_vocab_size")), names


# From transformers' names in memory, which adapters have, to those on disk.
_NOMIC_RENAMES = (
    (".encoder.layers.", ".layers."),
    (".embeddings.LayerNorm.", ".emb_ln."),
    (".self_attn.o_proj.", ".attn.out_proj."),
    (".up_proj.", ".fc11."),
    (".gate_proj.", ".fc12."),
    (".down_proj.", ".fc2."),
    (".post_attention_layernorm.", ".norm1."),
    (".post_mlp_layernorm.", ".norm2."),
)


def modernbert(config: Config) -> Described:
    parts.set_sizes(config, vocab=50368, width=768, layers=22, heads=12, context=8192)
    config.set_defaults(intermediate_size=1152, hidden_act="gelu", norm_eps=1e-5)
    config.set_defaults(global_rope_theta=1.6e5, local_rope_theta=1e4)
    config.set_defaults(local_attention=128, global_attn_every_n_layers=3)
    config.set_defaults(classifier_pooling="cls", classifier_activation="gelu")
    config.set_spellings(hidden_act=("hidden_activation",))
    config.require("rope_scaling")
    norm = NormSpec("layer", config.number("norm_eps"), bias=config.flag("norm_bias"))
    full = replace(parts.even_heads(config, bias=config.flag("attention_bias")), causal=False)
    sliding = replace(
        full,
        rope=read_layer_rope(config, full.head_dim, parts.SLIDING, "local_rope_theta"),
        window=config.size("local_attention") // 2 + 1,  # that setting spans both sides
    )
    full = replace(
        full, rope=read_layer_rope(config, full.head_dim, parts.FULL, "global_rope_theta")
    )
    mlp = parts.mlp(config, bias=config.flag("mlp_bias"))
    period = config.size("global_attn_every_n_layers")
    layers = [
        parts.serial_layer(sliding if slides else full, mlp, norm)
        for slides in parts.sliding_layers(config, lambda index: index % period > 0)
    ]
    layers[0] = replace(layers[0], attention_norms=BranchNorms())  # the embedding's norm serves
    dense = DenseSpec(
        "head.dense",
        config.size("hidden_size"),
        config.flag("classifier_bias"),
        config.choice("classifier_activation", parts.ACTIVATIONS),
        norm=norm,
    )
    mean = config.choice("classifier_pooling", {"cls": False, "mean": True})
    pooling = PoolingSpec("mean" if mean else "first", (dense,), steps_tag=True)
    spec = encoder(config, layers, norm, pooling)
    names = WeightNames(
        head="classifier",
        embedding="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        final_norm="final_norm",
        dense_norm="head.norm",
        attention_norms=NormNames("attn_norm"),
        out="attn.Wo",
        mlp_norms=NormNames("mlp_norm"),
        down="mlp.Wo",
        fused=(Fused("attn.Wqkv"), Fused("mlp.Wi", ("gate", "up"))),
        other_heads=("head", "decoder", "classifier"),
    )
    return replace(spec, final_norm=norm), names


def _set_defaults(config: Config, *, vocab: int) -> None:
    parts.set_sizes(config, vocab=vocab, width=768, layers=12, heads=12, context=512)
    config.set_defaults(intermediate_size=3072, hidden_act="gelu")
    config.set_defaults(layer_norm_eps=1e-12, type_vocab_size=2)
    config.require("is_decoder", False)


def _bert(config: Config, pooler: str, token_types: bool = True) -> ModelSpec:
    config.require("position_embedding_type", "absolute")
    norm = parts.layer_norm(config, "layer_norm_eps")
    mlp = parts.mlp(config, gated=False, bias=True)
    layer = post_norm_layer(parts.even_heads(config, bias=True), mlp, norm)
    types = config.size("type_vocab_size") if token_types else 0
    return encoder(config, layer, norm, _tanh_pooler(config, pooler), types)


def _tanh_pooler(config: Config, module: str) -> PoolingSpec:
    return PoolingSpec("first", (DenseSpec(module, config.size("hidden_size"), True, "tanh"),))


def post_norm_layer(attention: AttentionSpec, mlp: MlpSpec, norm: NormSpec) -> LayerSpec:
    norms = BranchNorms(on_sum=norm)
    return LayerSpec(replace(attention, causal=False), mlp, norms, norms)


def encoder(
    config: Config,
    layers: LayerSpec | Iterable[LayerSpec],
    norm: NormSpec,
    pooling: PoolingSpec,
    token_types: int = 0,
) -> ModelSpec:
    """`pooling` is that of the family's classifier. `models.pooling` decides what is kept of it."""
    spec = parts.decoder(config, layers, None, head_bias=True)
    embedding = replace(spec.embedding, token_types=token_types, norm=norm)
    return replace(spec, embedding=embedding, pooling=pooling)


def with_learned_positions(spec: ModelSpec, padding: int | None = None) -> ModelSpec:
    offset = 0 if padding is None else padding + 1
    positions = spec.trained_context - offset
    embedding = replace(
        spec.embedding, positions=positions, position_offset=offset, padding_id=padding
    )
    return replace(spec, embedding=embedding, trained_context=positions)
