"""Qwen3-ASR: an encoder whose rows enter Qwen3's prompt, as a picture's do."""

from dataclasses import replace

from qiln.info import SpeechInfo
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.families import qwen
from qiln.models.names import NormNames, WeightNames
from qiln.models.speech.parts import extractor_of
from qiln.models.speech.spec import (
    TORCH_NORM,
    AddSinusoids,
    AudioSpec,
    ConvolutionSpec,
    Hearing,
    Subsample,
)
from qiln.models.towers.parts import vit_layers
from qiln.models.towers.spec import Normalize, Project
from qiln.models.wrappers import Wrapper

_ROOT, _PROJECTOR = "model.audio_tower", "model.multi_modal_projector"
_FRAMES, _ROWS = 100, 13  # of a second, which is convolved alone


def qwen3_asr(config: Config) -> Hearing:
    if config.has("thinker_config"):
        config.refuse("model_type", "this is the qwen-asr package's layout; use transformers' own")
    if not config.mapping("text_config"):
        config.reject("text_config", "the settings of the text model")
    config.set_defaults(audio_token_id=151676, tie_word_embeddings=True)
    inner = config.section("text_config")
    inner.require("model_type", "qwen3")
    wrapper = Wrapper("qwen3", (), tied=True)
    text, names = wrapper.around(qwen.qwen3(inner), config.flag("tie_word_embeddings"))

    tower, extractor = config.section("audio_config"), extractor_of(config)
    tower.set_spellings(
        hidden_size=("hidden_size", "d_model"),
        num_hidden_layers=("encoder_layers",),
        num_attention_heads=("num_attention_heads", "encoder_attention_heads"),
        intermediate_size=("intermediate_size", "encoder_ffn_dim"),
        hidden_act=("activation_function",),
    )
    tower.set_defaults(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16)
    tower.set_defaults(intermediate_size=4096, hidden_act="gelu", num_mel_bins=128)
    tower.set_defaults(n_window_infer=800, downsample_hidden_size=480)
    tower.require("n_window", _FRAMES // 2)
    width, bins = tower.size("hidden_size", least=4), tower.size("num_mel_bins", most=1024)
    seconds = tower.size("n_window_infer", least=_FRAMES, most=3000) // _FRAMES
    for key, usual in (("hop_length", 160), ("n_fft", 400), ("feature_size", bins), ("dither", 0)):
        extractor.require(key, usual)
    extractor.set_defaults(min_length=8000)
    settings = {"filters": bins, "block_seconds": seconds}
    settings["least_samples"] = extractor.size("min_length", least=0, most=480000)
    settings["placeholder"] = config.size("audio_token_id", least=0, most=text.vocab_size - 1)
    channels = tower.size("downsample_hidden_size")
    halving = ConvolutionSpec("", channels, (3, 3), 2, (1, 1), activation="gelu", bins_first=True)
    convolutions = tuple(replace(halving, module=f"{_ROOT}.conv2d{n}") for n in (1, 2, 3))
    activation = tower.choice("hidden_act", parts.ACTIVATIONS)
    audio = AudioSpec(
        SpeechInfo("qwen3_asr", settings),
        most_rows=seconds * _ROWS,  # attention stays within such a block, so each is an input
        before=(
            Subsample(convolutions, 8, bins),
            Project(f"{_ROOT}.conv_out", width, bias=False),
            AddSinusoids(_ROWS),
        ),
        layers=vit_layers(tower, TORCH_NORM),
        names=WeightNames(
            root=_ROOT,
            attention_norms=NormNames("self_attn_layer_norm"),
            out="self_attn.out_proj",
            mlp_norms=NormNames("final_layer_norm"),
            up="fc1",
            down="fc2",
        ),
        after=(
            Normalize(f"{_ROOT}.ln_post", TORCH_NORM),
            Project(f"{_PROJECTOR}.linear_1", width, activation=activation),
            Project(f"{_PROJECTOR}.linear_2", text.width),
        ),
        reader="text",
    )
    return text, replace(names, buffers=(*names.buffers, "positional_embedding")), audio
