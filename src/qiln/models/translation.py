"""From `config.json` to a ModelSpec. Needs no weights, so it can refuse before they are fetched."""

import difflib
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from qiln.checkpoint.layout import IMAGE_PROCESSOR
from qiln.errors import CheckpointError, UnsupportedError
from qiln.models.config import Config
from qiln.models.dual_encoders import DUAL_ENCODERS, TOWERS, picture_half, text_half
from qiln.models.encoder_decoders import ENCODER_DECODERS, EncoderSpec
from qiln.models.families import DRAFT_HEADS, ENCODERS, FAMILIES, INNER_FAMILIES
from qiln.models.names import WeightNames
from qiln.models.parts import Described
from qiln.models.pooling import classifies, embeds, with_task
from qiln.models.spec import ModelSpec
from qiln.models.speech import RECOGNISERS
from qiln.models.speech.spec import AudioSpec
from qiln.models.towers.spec import TowerSpec
from qiln.models.wrappers import WRAPPERS, Wrapper, with_tower

_TASK = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")

# Near relatives that spelling does not reveal.
_RELATIVES = {
    "RefinedWeb": "falcon",
    "RefinedWebModel": "falcon",
    "kimi_k2": "deepseek_v3",
    "mixformer-sequential": "phi",
    "phi-msft": "phi",
    "qwen2_moe": "qwen3_moe",
}

_NO_PROCESSOR = "its checkpoint has no preprocessor_config.json"

_COMMON_SETTINGS: dict[str, Any] = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "pruned_heads": {},
    "per_layer_config": {},
}


@dataclass(frozen=True)
class Translation:
    spec: ModelSpec
    names: WeightNames
    settings: frozenset[str]  # the keys of config.json that count, whether or not it has them
    tower: TowerSpec | None = None
    no_pictures: str = ""  # why a multimodal checkpoint has no `tower`
    encoder: EncoderSpec | None = None  # of an encoder-decoder, whose decoder is `spec`
    audio: AudioSpec | None = None

    def is_of_draft_head(self, tensor: str) -> bool:
        """One that comes with a model, which can do without it."""
        if self.spec.draft is None or self.spec.pooling is not None:
            return False
        return self.names.modules.passed_over_around(tensor) == self.names.draft.owner


def translate(config: Mapping[str, Any], *, no_pictures: str = "") -> Translation:
    """Give `no_pictures`, a reason, for the text model alone."""
    if not isinstance(config, Mapping):
        raise CheckpointError("config.json must hold a JSON object")
    settings = Config(config)
    if head := DRAFT_HEADS.get(str(settings.get("model_type"))):
        _refuse_quantised(settings)
        return Translation(*head(settings), frozenset(settings.keys_read))
    known = [*FAMILIES, *WRAPPERS, *ENCODERS, *DUAL_ENCODERS, *ENCODER_DECODERS, *RECOGNISERS]
    family = _family_name(settings, sorted(known))
    _refuse_remote_code(settings, family)
    _refuse_quantised(settings)
    if family in RECOGNISERS:
        return _recogniser(settings, family)
    _refuse_other_tasks(settings, family)
    settings.set_defaults(pictures=True)  # Qiln's own, for config_overrides
    if not settings.flag("pictures"):
        no_pictures = "it was loaded for text alone"
    if family in DUAL_ENCODERS:
        return _dual_encoder(settings, family, no_pictures)
    if family in ENCODER_DECODERS:
        return _encoder_decoder(settings, family)
    if family not in WRAPPERS:
        spec, names = with_task(settings, _describe(settings, family))
        return Translation(spec, names, frozenset(settings.keys_read))
    wrapper, text = WRAPPERS[family], settings.section("text_config")
    if not settings.mapping("text_config"):
        if not wrapper.flat:
            settings.reject("text_config", "the settings of the text model")
        text = Config({**config, "model_type": wrapper.text_family})
    text.set_defaults(model_type=wrapper.text_family)
    settings.set_defaults(tie_word_embeddings=wrapper.tied)
    _refuse_quantised(text)
    described = _describe(text, _family_name(text, [*FAMILIES, *INNER_FAMILIES]))
    described = wrapper.around(described, settings.flag("tie_word_embeddings"))
    spec, names = with_task(settings, described)
    tower = None
    try:
        no_pictures = no_pictures or _hindrance(settings, wrapper, spec)
        if wrapper.vision and not no_pictures:
            seeing = wrapper.vision(settings, spec)
            tower, spec, names = seeing.tower, seeing.text, wrapper.with_tower(names, seeing.tower)
            if settings.mapping(IMAGE_PROCESSOR).get("guessed"):
                tower = replace(tower, pictures=replace(tower.pictures, guessed=True))
    except (CheckpointError, UnsupportedError) as error:  # text is still answered rightly
        no_pictures = str(error)
    return Translation(
        spec, names, frozenset(settings.keys_read | text.keys_read), tower, no_pictures
    )


def _dual_encoder(config: Config, family: str, no_pictures: str) -> Translation:
    spec, names = text_half(config, family)
    tower = None
    if config.get(IMAGE_PROCESSOR) is None:
        no_pictures = _NO_PROCESSOR
    try:
        if not no_pictures:
            tower = picture_half(config, family)
            names = with_tower(names, tower, TOWERS)
    except (CheckpointError, UnsupportedError) as error:
        no_pictures = str(error)
    return Translation(spec, names, frozenset(config.keys_read), tower, no_pictures)


def _encoder_decoder(config: Config, family: str) -> Translation:
    if embeds(config):
        raise UnsupportedError(f"a {family} model cannot embed texts; use an encoder, such as bert")
    described, encoder = ENCODER_DECODERS[family](config)
    if classifies(config) and encoder.speech:
        raise UnsupportedError(f"a {family} model cannot classify; use it to transcribe")
    spec, names = with_task(config, described)
    if spec.pooling is not None:  # the decoder reads the text too, up to its last token
        info = replace(spec.pooling.info, pad_id=None)
        spec = replace(spec, pooling=replace(spec.pooling, info=info))
    return Translation(spec, names, frozenset(config.keys_read), encoder=encoder)


def _recogniser(config: Config, family: str) -> Translation:
    tasks = "ForCTC", "ForTDT", "ForConditionalGeneration"
    classes = [str(name) for name in config.sequence("architectures") or ()]
    if classes and not any(name.endswith(tasks) for name in classes):
        config.refuse("architectures", "use a checkpoint that was trained to transcribe")
    if embeds(config) or classifies(config):
        raise UnsupportedError(f"a {family} model cannot embed or classify; use it to transcribe")
    spec, names, audio = RECOGNISERS[family](config)
    return Translation(spec, names, frozenset(config.keys_read), audio=audio)


def _hindrance(config: Config, wrapper: Wrapper, text: ModelSpec) -> str:
    if wrapper.vision is None:
        return "Qiln does not run this family's tower"
    if text.pooling is not None:
        return "it was loaded to embed or classify text"
    if config.get(IMAGE_PROCESSOR) is None:
        return _NO_PROCESSOR
    return ""


def _describe(config: Config, family: str) -> Described:
    """Any config may have these settings. Unless the family reads one, it must change nothing."""
    described = (FAMILIES | INNER_FAMILIES | ENCODERS)[family](config)
    for key, harmless in _COMMON_SETTINGS.items():
        if key not in config.keys_read:
            config.require(key, harmless)
    return described


def _family_name(config: Config, known: list[str]) -> str:
    name = config.get("model_type")
    if not isinstance(name, str):
        config.reject("model_type", "the name of a model family, such as 'llama'")
    classes = [str(each).lower() for each in config.sequence("architectures") or ()]
    if name == "mistral3" and "lightonocrforconditionalgeneration" in classes:
        return "lighton_ocr"  # it was published under its relative's name
    if name in known:
        return name
    nearest = _RELATIVES.get(name) or next(
        iter(difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.65)), None
    )
    cause = "is not supported"
    if config.get("auto_map"):
        cause = "needs the checkpoint's own code (auto_map), and Qiln never runs remote code"
    advice = f"the nearest supported family is {nearest!r}; " if nearest else ""
    advice += f"the families are {', '.join(known)}"
    raise UnsupportedError(f"the model_type {reprlib.repr(name)} {cause}; {advice}")


def remote_code(config: Config) -> str | None:
    """The class in the checkpoint's own code that would run the model."""
    family, targets = config.get("model_type"), config.mapping("auto_map")
    pooled = family in (*ENCODERS, *DUAL_ENCODERS) or embeds(config) or classifies(config)
    target = targets.get("AutoModelForCausalLM") or (targets.get("AutoModel") if pooled else None)
    return None if target is None else str(target)[:200]


def _refuse_remote_code(config: Config, family: str) -> None:
    """Many families began as code in their checkpoints. A derivative has another class's name."""
    if (target := remote_code(config)) is None:
        return
    named = _TASK.sub("", target.rpartition(".")[2]).lower()
    same = named == re.sub(r"_text$|[-_]", "", family)
    # The code beside a decoder that embeds keeps the name, and often makes it attend both ways.
    if not same or (embeds(config) and family not in ENCODERS):
        raise UnsupportedError(
            f"config.json points to remote code (auto_map: {target!r}), which Qiln "
            f"never runs; if the model is a plain {family}, remove auto_map from config.json"
        )


def _refuse_quantised(config: Config) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if settings := config.get(key):
            method = settings.get("quant_method") if isinstance(settings, Mapping) else None
            named = f"{key}: {reprlib.repr(method)}" if method else key
            raise UnsupportedError(
                f"the checkpoint is already quantised ({named}), and such weights are not read; "
                "Qiln reads gptq, awq, fp8, compressed-tensors, mxfp4, MLX, modelopt and "
                "auto-round checkpoints and GGUF files, and quantises a float checkpoint itself"
            )


def _refuse_other_tasks(config: Config, family: str) -> None:
    if embeds(config) or classifies(config):
        return
    tasks: tuple[str, ...] = ("ForCausalLM", "ForConditionalGeneration")[: 1 + (family in WRAPPERS)]
    if family in ENCODER_DECODERS:
        tasks = ("ForConditionalGeneration",)
    if family in ENCODERS:
        tasks = "ForMaskedLM", "ForPreTraining", "ForTokenClassification"
    classes = [str(name) for name in config.sequence("architectures") or ()]
    others = [name for name in classes if "For" in name and not any(t in name for t in tasks)]
    if classes and others == classes:
        config.refuse("architectures", "use a checkpoint that generates, embeds or classifies text")
