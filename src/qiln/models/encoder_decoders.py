"""Encoder-decoders: Whisper, BART and T5. Each half is a ModelSpec of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from qiln.checkpoint.layout import GENERATION
from qiln.info import ModuleNames, SourceInfo, SpeechInfo
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import CrossNames, NormNames, WeightNames, separate
from qiln.models.parts import Described
from qiln.models.pooling import classifies
from qiln.models.spec import (
    AttentionSpec,
    BranchNorms,
    DenseSpec,
    EmbeddingSpec,
    FramesSpec,
    HeadSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    PoolingSpec,
)


@dataclass(frozen=True)
class EncoderSpec:
    spec: ModelSpec
    names: WeightNames
    source: SourceInfo
    speech: SpeechInfo | None = None


_LAYER_NORM = NormSpec("layer", 1e-5, bias=True)
# Checkpoints and adapters come from the model with its head, or from the bare one.
_MODULES = ModuleNames(renames=((".model.", "."), (".proj_out.", ".lm_head.")))
_WHISPER_SETTINGS = {  # ours, and generation_config.json's
    "multilingual": "is_multilingual",
    "no_timestamps": "no_timestamps_token_id",
    "previous": "prev_sot_token_id",
    "max_initial_timestamp_index": "max_initial_timestamp_index",
    "tasks": "task_to_id",
}


def whisper(config: Config) -> tuple[Described, EncoderSpec]:
    _set_bart_sizes(config, vocab=51865, width=384, layers=4, heads=6)
    config.set_defaults(num_mel_bins=80, max_source_positions=1500, max_target_positions=448)
    config.set_defaults(decoder_start_token_id=50257, median_filter_width=7)
    norms, frames = BranchNorms(on_input=_LAYER_NORM), FramesSpec(config.size("num_mel_bins"))
    encoder, decoder = (
        replace(_bart_half(config, half, key, norms, unbiased_keys=True), final_norm=_LAYER_NORM)
        for half, key in (("encoder", "max_source_positions"), ("decoder", "max_target_positions"))
    )
    generation = Config(config.mapping(GENERATION), file="generation_config.json")
    generation.set_defaults(decoder_start_token_id=config.get("decoder_start_token_id"))
    settings = {
        "mels": frames.filters,
        "frames": 2 * encoder.trained_context,
        "start": _token(generation, "decoder_start_token_id", decoder),
        "decoder_layers": len(decoder.layers),
        "median_filter_width": config.size("median_filter_width"),
        **_whisper_tokens(generation),
    }
    source = SourceInfo(alignment_heads=_alignment_heads(generation, config))
    names = replace(_bart_names("encoder"), convolutions=("encoder.conv1", "encoder.conv2"))
    speech = SpeechInfo("whisper", settings)
    described = decoder, replace(_bart_names("decoder"), head="proj_out")
    return described, EncoderSpec(replace(encoder, frames=frames), names, source, speech)


def _whisper_tokens(generation: Config) -> dict[str, Any]:
    found = {ours: generation.get(theirs) for ours, theirs in _WHISPER_SETTINGS.items()}
    languages = generation.mapping("lang_to_id").items()
    found["languages"] = {str(name).strip("<|>"): token for name, token in languages}
    return {name: value for name, value in found.items() if value is not None}


def _alignment_heads(generation: Config, config: Config) -> tuple[tuple[int, int], ...]:
    """Distilled checkpoints may still name their teacher's. Whisper's own default serves then."""
    layers, heads = config.size("decoder_layers"), config.size("decoder_attention_heads")
    every = [(layer, head) for layer in range(layers) for head in range(heads)]
    named = generation.sequence("alignment_heads") or ()
    if named and all(isinstance(pair, list | tuple) and tuple(pair) in every for pair in named):
        return tuple(pair for pair in every if pair in map(tuple, named))
    return tuple(every[layers // 2 * heads :])


def bart(config: Config) -> tuple[Described, EncoderSpec]:
    _set_bart_sizes(config, vocab=50265, width=1024, layers=12, heads=16)
    config.set_defaults(max_position_embeddings=1024, decoder_start_token_id=2)
    for key in ("normalize_before", "add_final_layer_norm", "static_position_embeddings"):
        config.require(key, False)
    scale = config.size("d_model") ** 0.5 if config.flag("scale_embedding") else 1.0

    def half(name: str) -> ModelSpec:
        spec = _bart_half(config, name, "max_position_embeddings", BranchNorms(on_sum=_LAYER_NORM))
        embedding = replace(spec.embedding, scale=scale, position_offset=2, norm=_LAYER_NORM)
        return replace(spec, embedding=embedding)

    decoder, names = half("decoder"), _bart_names("decoder")
    if classifies(config):
        dense = DenseSpec("classification_head.dense", decoder.width, activation="tanh")
        decoder = replace(decoder, pooling=PoolingSpec("last", (dense,)))
        others = "lm_head", "final_logits_bias"
        names = replace(names, head="classification_head.out_proj", other_heads=others)
    else:
        decoder = replace(decoder, head=replace(decoder.head, bias=True))
        names = replace(names, head_bias="final_logits_bias")
    source = _text_source(config, decoder)
    return (decoder, names), EncoderSpec(half("encoder"), _bart_names("encoder"), source)


def _set_bart_sizes(config: Config, *, vocab: int, width: int, layers: int, heads: int) -> None:
    config.set_defaults(vocab_size=vocab, d_model=width, activation_function="gelu")
    config.set_defaults(tie_word_embeddings=True)
    for half in ("encoder", "decoder"):
        sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
        config.set_defaults(**{f"{half}_{name}": size for name, size in sizes.items()})


def _bart_half(
    config: Config, half: str, context: str, norms: BranchNorms, unbiased_keys: bool = False
) -> ModelSpec:
    width, positions = config.size("d_model"), config.size(context)
    heads = config.divisor(f"{half}_attention_heads", width, "columns")
    size, decodes = width // heads, half == "decoder"
    attention = AttentionSpec(heads, heads, size, size**-0.5, qkv_bias=True, out_bias=True)
    attention = replace(attention, unbiased_keys=unbiased_keys, causal=decodes)
    activation = config.choice("activation_function", parts.ACTIVATIONS)
    mlp = MlpSpec(config.size(f"{half}_ffn_dim"), activation, gated=False, bias=True)
    layer = LayerSpec(attention, mlp, norms, norms, cross=attention if decodes else None)
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        width=width,
        trained_context=positions,
        embedding=EmbeddingSpec(width, positions=positions),
        layers=(layer,) * config.size(f"{half}_layers", most=parts.MAX_LAYERS),
        final_norm=None,
        head=HeadSpec(tied=config.flag("tie_word_embeddings")),
    )


def _bart_names(half: str) -> WeightNames:
    def norms(module: str) -> NormNames:
        return NormNames(on_input=module, on_sum=module)

    cross = {part: f"encoder_attn.{part}_proj" for part in ("q", "k", "v", "out")}
    return WeightNames(
        embedding=f"{half}.embed_tokens",
        shared_embedding="shared",
        positions=f"{half}.embed_positions",
        embedding_norm=f"{half}.layernorm_embedding",
        final_norm=f"{half}.layer_norm",
        layers=f"{half}.layers",
        attention_norms=norms("self_attn_layer_norm"),
        out="self_attn.out_proj",
        cross=CrossNames(separate(**cross), norms("encoder_attn_layer_norm")),
        mlp_norms=norms("final_layer_norm"),
        up="fc1",
        down="fc2",
        buffers=("encoder.version", "decoder.version"),
        modules=_MODULES,
    )


def t5(config: Config) -> tuple[Described, EncoderSpec]:
    config.set_defaults(vocab_size=32128, d_model=512, d_kv=64, d_ff=2048, num_layers=6)
    config.set_defaults(num_heads=8, layer_norm_epsilon=1e-6, feed_forward_proj="relu")
    config.set_defaults(relative_attention_num_buckets=32, relative_attention_max_distance=128)
    config.set_defaults(n_positions=512, tie_word_embeddings=True)
    config.set_defaults(decoder_start_token_id=config.get("pad_token_id") or 0)
    config.set_if_null("num_decoder_layers", config.get("num_layers"))
    config.set_if_null("scale_decoder_outputs", config.flag("tie_word_embeddings"))
    if classifies(config):
        config.refuse("architectures", "a t5 model can only generate text")
    # As in transformers, "gated-gelu" alone means the approximation by tanh.
    gates = {f"gated-{name}": kind for name, kind in parts.ACTIVATIONS.items()}
    kinds = parts.ACTIVATIONS | gates | {"gated-gelu": parts.ACTIVATIONS["gelu_new"]}
    activation = config.choice("feed_forward_proj", kinds)
    if config.get("dense_act_fn") is not None:
        activation = config.choice("dense_act_fn", parts.ACTIVATIONS)
    mlp = MlpSpec(config.size("d_ff"), activation, gated=config.get("feed_forward_proj") in gates)
    heads, width = config.size("num_heads", most=parts.MAX_HEADS), config.size("d_model")
    cross = AttentionSpec(heads, heads, config.size("d_kv", most=parts.MAX_HEAD_DIM), scale=1.0)
    buckets = config.size("relative_attention_num_buckets", least=4)
    farthest = config.size("relative_attention_max_distance", least=buckets // 2 + 1, most=2**16)
    attention = replace(cross, distance_buckets=buckets, farthest_bucket=farthest)
    norm = NormSpec("rms", config.number("layer_norm_epsilon"))
    layer = parts.serial_layer(attention, mlp, norm)
    scale = width**-0.5 if config.flag("scale_decoder_outputs") else 1.0

    def half(layer: LayerSpec, count: str) -> ModelSpec:
        return ModelSpec(
            vocab_size=config.size("vocab_size"),
            width=width,
            trained_context=config.size("n_positions"),
            embedding=EmbeddingSpec(width),
            layers=(layer,) * config.size(count, most=parts.MAX_LAYERS),
            final_norm=norm,
            head=HeadSpec(tied=config.flag("tie_word_embeddings"), scale=scale),
        )

    encoder = half(parts.with_attention(layer, causal=False), "num_layers")
    decoder = half(replace(layer, cross=cross), "num_decoder_layers")
    source = _text_source(config, decoder)
    described = decoder, _t5_names("decoder", 2, mlp)
    return described, EncoderSpec(encoder, _t5_names("encoder", 1, mlp), source)


def _t5_names(half: str, mlp_place: int, mlp: MlpSpec) -> WeightNames:
    def attention(module: str) -> Mapping[str, str]:
        return {part: f"{module}.{part[0]}" for part in ("q", "k", "v", "out")}

    dense = f"layer.{mlp_place}.DenseReluDense"
    cross = separate(**attention("layer.1.EncDecAttention"))
    return WeightNames(
        embedding=f"{half}.embed_tokens",
        shared_embedding="shared",
        distance_biases=f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias",
        final_norm=f"{half}.final_layer_norm",
        layers=f"{half}.block",
        attention_norms=NormNames("layer.0.layer_norm"),
        fused=separate(**attention("layer.0.SelfAttention")),
        cross=CrossNames(cross, NormNames("layer.1.layer_norm")),
        mlp_norms=NormNames(f"layer.{mlp_place}.layer_norm"),
        gate=f"{dense}.wi_0",
        up=f"{dense}.wi_1" if mlp.gated else f"{dense}.wi",
        down=f"{dense}.wo",
        buffers=("EncDecAttention.relative_attention_bias.weight",),  # which nothing ever read
        modules=_MODULES,
    )


def _text_source(config: Config, decoder: ModelSpec) -> SourceInfo:
    key = "decoder_start_token_id"
    generation = Config(config.mapping(GENERATION), file="generation_config.json")
    generation.require("encoder_no_repeat_ngram_size", 0)
    generation.require("encoder_repetition_penalty", 1)
    holder = config if decoder.pooling or generation.get(key) is None else generation
    return SourceInfo(start=(_token(holder, key, decoder),))


def _token(config: Config, key: str, decoder: ModelSpec) -> int:
    return config.size(key, least=0, most=decoder.vocab_size - 1)


ENCODER_DECODERS: dict[str, Callable[[Config], tuple[Described, EncoderSpec]]] = {
    "bart": bart,
    "t5": t5,
    "whisper": whisper,
}
