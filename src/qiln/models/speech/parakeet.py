"""NVIDIA's Parakeet: a FastConformer, with a CTC head or a token-and-duration transducer."""

from dataclasses import replace
from typing import Any

from qiln.info import SpeechInfo
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import RelativeNames, WeightNames
from qiln.models.spec import RelativeSpec
from qiln.models.speech.parts import extractor_of, without_text
from qiln.models.speech.spec import (
    Amplify,
    AudioSpec,
    AudioStep,
    ConformerSpec,
    ConvolutionSpec,
    Hearing,
    Subsample,
    TransducerSpec,
)
from qiln.models.towers.spec import Project

_WINDOW = 3000  # frames, which are 30 seconds
_NAMES = WeightNames(
    root="encoder",
    relative=RelativeNames(
        keys="self_attn.relative_k_proj",
        content_bias="self_attn.bias_u",
        position_bias="self_attn.bias_v",
    ),
    buffers=("num_batches_tracked",),  # a conversion may have made them floats
)


def parakeet_ctc(config: Config) -> Hearing:
    config.set_defaults(vocab_size=1025, pad_token_id=1024)
    vocab = config.size("vocab_size")
    audio, width = _encoder(config, blank=config.size("pad_token_id", least=0, most=vocab - 1))
    head = Project("ctc_head", vocab, kernel=(width, 1), exact=True)
    return without_text(vocab, width, audio.most_rows), _NAMES, replace(audio, after=(head,))


def parakeet_tdt(config: Config) -> Hearing:
    config.set_defaults(vocab_size=8193, blank_token_id=8192, durations=(0, 1, 2, 3, 4))
    config.set_defaults(decoder_hidden_size=640, num_decoder_layers=2, hidden_act="relu")
    config.set_defaults(max_symbols_per_step=10)
    vocab, width = config.size("vocab_size"), config.size("decoder_hidden_size")
    durations = list(config.sequence("durations") or ())
    if not durations or not all(type(each) is int and each >= 0 for each in durations):
        config.reject("durations", "a list of whole numbers")
    audio, _ = _encoder(
        config,
        blank=config.size("blank_token_id", least=0, most=vocab - 1),
        durations=durations,
        most_symbols=config.size("max_symbols_per_step", most=1000),
    )
    transducer = TransducerSpec(
        config.size("num_decoder_layers", most=parts.MAX_LAYERS),
        config.choice("hidden_act", parts.ACTIVATIONS),
        len(durations),
    )
    audio = replace(audio, after=(Project("encoder_projector", width),), reader=transducer)
    return without_text(vocab, width, 1), _NAMES, audio


def _encoder(whole: Config, **decoding: Any) -> tuple[AudioSpec, int]:
    """With its width."""
    config, extractor = whole.section("encoder_config"), extractor_of(whole)
    config.set_defaults(hidden_size=1024, num_hidden_layers=24, num_attention_heads=8)
    config.set_defaults(intermediate_size=4096, hidden_act="silu", conv_kernel_size=9)
    config.set_defaults(attention_bias=True, convolution_bias=True, scale_input=True)
    config.set_defaults(num_mel_bins=80, subsampling_factor=8)
    width, bias = config.size("hidden_size"), config.flag("attention_bias")
    steps = config.size("subsampling_factor", least=2, most=64)
    if steps & (steps - 1):
        config.reject("subsampling_factor", "a power of two")
    bins, rows = config.size("num_mel_bins", most=1024), -(-_WINDOW // steps)
    relative = RelativeSpec(reach=rows - 1, query_biases=True)
    attention = replace(parts.even_heads(config, bias=bias), causal=False, relative=relative)
    config.require("head_dim", attention.head_dim)
    mlp, kernel = parts.mlp(config, gated=False, bias=bias), _odd(config, "conv_kernel_size")
    layer = ConformerSpec(attention, mlp, kernel, config.flag("convolution_bias"))

    extractor.set_defaults(preemphasis=0.97)
    for key, usual in (("hop_length", 160), ("n_fft", 512), ("win_length", 400)):
        extractor.require(key, usual)
    extractor.require("feature_size", bins)
    emphasis = extractor.number("preemphasis") if extractor.get("preemphasis") else 0.0
    settings = {"filters": bins, "frames": steps, "preemphasis": emphasis, **decoding}
    before: tuple[AudioStep, ...] = (
        Subsample(_subsampling(config, steps), steps, bins),
        Project("encoder.subsampling.linear", width),
        *([Amplify(width**0.5)] if config.flag("scale_input") else []),
    )
    layers = (layer,) * parts.layer_count(config)
    return AudioSpec(SpeechInfo("parakeet", settings), rows, before, layers, _NAMES, ()), width


def _subsampling(config: Config, steps: int) -> tuple[ConvolutionSpec, ...]:
    """After the first, each halving is a convolution of every channel alone, and then a mixing."""
    config.set_defaults(subsampling_conv_channels=256, subsampling_conv_kernel_size=3)
    config.set_defaults(subsampler_hidden_act="relu")
    config.require("subsampling_conv_stride", 2)
    channels = config.size("subsampling_conv_channels")
    taps, module = _odd(config, "subsampling_conv_kernel_size"), "encoder.subsampling.layers"
    activation = config.choice("subsampler_hidden_act", parts.ACTIVATIONS)
    halving = ConvolutionSpec(f"{module}.0", channels, (taps, taps), 2, (taps // 2, taps // 2))
    layers = [replace(halving, activation=activation)]
    for index in range(1, steps.bit_length() - 1):
        layers += (
            replace(halving, module=f"{module}.{3 * index - 1}", groups=channels),
            ConvolutionSpec(f"{module}.{3 * index}", channels, (1, 1), activation=activation),
        )
    return tuple(layers)


def _odd(config: Config, key: str) -> int:
    if (size := config.size(key, most=31)) % 2 == 0:
        config.reject(key, "an odd number")
    return size
