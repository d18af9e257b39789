"""wav2vec 2.0 with a CTC head: convolutions of the samples themselves, and then BERT's layers."""

from dataclasses import replace
from math import prod

from qiln.info import ModuleNames, SpeechInfo
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import NormNames, WeightNames
from qiln.models.spec import BranchNorms, LayerSpec
from qiln.models.speech.parts import extractor_of, without_text
from qiln.models.speech.spec import AddConvolved, AudioSpec, ConvolutionSpec, Hearing, Subsample
from qiln.models.towers.spec import Normalize, Project

_ROOT = "wav2vec2"
_WINDOW = 30 * 16000  # samples
_MOST_ROWS = 4096  # of a window, however short the strides are
_RENAMES = (
    (".parametrizations.weight.original0.", ".weight_g."),
    (".parametrizations.weight.original1.", ".weight_v."),
)


def wav2vec2(config: Config) -> Hearing:
    config.set_defaults(vocab_size=32, hidden_size=768, num_hidden_layers=12, pad_token_id=0)
    config.set_defaults(num_attention_heads=12, intermediate_size=3072, hidden_act="gelu")
    config.set_defaults(layer_norm_eps=1e-5, feat_extract_activation="gelu")
    config.set_defaults(num_conv_pos_embeddings=128, num_conv_pos_embedding_groups=16)
    config.require("add_adapter", False)
    config.require("adapter_attn_dim")
    vocab, width = config.size("vocab_size"), config.size("hidden_size")
    norm, is_stable = (
        parts.layer_norm(config, "layer_norm_eps"),
        config.flag("do_stable_layer_norm"),
    )
    attention = replace(parts.even_heads(config, bias=True), causal=False)
    norms = BranchNorms(on_input=norm) if is_stable else BranchNorms(on_sum=norm)
    layer = LayerSpec(attention, parts.mlp(config, gated=False, bias=True), norms, norms)

    convolutions, hop, reach = _convolutions(config), 1, 1
    for each in convolutions:
        reach, hop = reach + (each.kernel[0] - 1) * hop, hop * each.stride
    if reach < hop:
        config.refuse("conv_kernel", "the kernels must cover their strides")
    skip = -(-(reach - 1) // hop)  # so that the rows hold every sample
    extractor = extractor_of(config)
    extractor.set_defaults(do_normalize=True)
    settings = {"hop": hop, "reach": reach, "skip": skip}
    settings["normalize"] = extractor.flag("do_normalize")
    settings["blank"] = config.size("pad_token_id", least=0, most=vocab - 1)
    rows = min(_WINDOW // hop, _MOST_ROWS) + skip
    own_norm = (Normalize(f"{_ROOT}.encoder.layer_norm", norm),)
    names = WeightNames(
        root=_ROOT,
        layers="encoder.layers",
        attention_norms=NormNames("layer_norm", on_sum="layer_norm"),
        q="attention.q_proj",
        k="attention.k_proj",
        v="attention.v_proj",
        out="attention.out_proj",
        mlp_norms=NormNames("final_layer_norm", on_sum="final_layer_norm"),
        up="feed_forward.intermediate_dense",
        down="feed_forward.output_dense",
        buffers=("masked_spec_embed",),  # only training masks rows
        modules=ModuleNames(_RENAMES),
    )
    audio = AudioSpec(
        SpeechInfo("wav2vec2", settings),
        most_rows=rows,
        before=(
            Subsample(convolutions, hop, skip=skip),
            Normalize(f"{_ROOT}.feature_projection.layer_norm", norm),
            Project(f"{_ROOT}.feature_projection.projection", width),
            AddConvolved(_positions(config, width)),
            *(() if is_stable else own_norm),
        ),
        layers=(layer,) * parts.layer_count(config),
        names=names,
        after=(*(own_norm if is_stable else ()), Project("lm_head", vocab, exact=True)),
    )
    return without_text(vocab, width, rows, limited=False), names, audio


def _convolutions(config: Config) -> tuple[ConvolutionSpec, ...]:
    config.set_defaults(conv_dim=(512,) * 7, conv_stride=(5, *[2] * 6), feat_extract_norm="group")
    config.set_defaults(conv_kernel=(10, 3, 3, 3, 3, 2, 2))
    count = min(max(len(config.sequence("conv_dim") or ()), 1), 32)
    channels, kernels, strides = (
        [max(int(size), 1) for size in config.numbers(key, count)]
        for key in ("conv_dim", "conv_kernel", "conv_stride")
    )
    if prod(strides) > 4096:
        config.refuse("conv_stride", "together they may span 4096 samples")
    over_time = config.choice("feat_extract_norm", {"group": True, "layer": False})
    return tuple(
        ConvolutionSpec(
            f"{_ROOT}.feature_extractor.conv_layers.{index}.conv",
            channels[index],
            (kernels[index],),
            strides[index],
            bias=config.flag("conv_bias"),
            activation=config.choice("feat_extract_activation", parts.ACTIVATIONS),
            norm="channels" if not over_time else None if index else "time",
            norm_module=f"{_ROOT}.feature_extractor.conv_layers.{index}.layer_norm",
        )
        for index in range(count)
    )


def _positions(config: Config, width: int) -> ConvolutionSpec:
    taps = config.size("num_conv_pos_embeddings", most=1024)
    return ConvolutionSpec(
        f"{_ROOT}.encoder.pos_conv_embed.conv",
        width,
        (taps,),
        padding=(taps // 2, (taps - 1) // 2),
        groups=config.divisor("num_conv_pos_embedding_groups", width, "channels"),
        activation=config.choice("feat_extract_activation", parts.ACTIVATIONS),
        weight_norm=True,
    )
