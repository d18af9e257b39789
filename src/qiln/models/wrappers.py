"""Multimodal checkpoints. Each wraps a text model, whose settings are in `text_config`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from qiln.info import ModuleNames
from qiln.models.config import Config
from qiln.models.names import WeightNames
from qiln.models.parts import Described
from qiln.models.spec import ModelSpec
from qiln.models.towers import gemma3, gemma4, idefics3, lfm2_vl, llava, pixtral, qwen_vl
from qiln.models.towers.spec import Seeing, TowerSpec

# The places where one release of transformers or another keeps the text model and its head.
WRAPPED = (
    (".language_model.model.", ".language_model."),
    (".model.language_model.", ".language_model."),
    (".language_model.lm_head.", ".lm_head."),
    (".language_model.", ".model."),
    (".model.text_model.", ".model."),
)


@dataclass(frozen=True)
class Wrapper:
    text_family: str  # unless `text_config` names another
    towers: tuple[str, ...]
    tied: bool  # the default of the wrapper's own tie_word_embeddings
    vision: Callable[[Config, ModelSpec], Seeing] | None = None  # translates the vision tower
    audio: tuple[str, ...] = ()  # those of `towers` that pictures do not use either
    flat: bool = False  # without a `text_config`, the text model's settings are at the top

    def around(self, described: Described, tied: bool) -> Described:
        """Either level may say that the head is tied. A stored head that differs is still used."""
        spec, names = described
        modules = _wrapped(names.modules, self.towers)
        head = replace(spec.head, tied=tied or spec.head.tied)
        return replace(spec, head=head), replace(names, modules=modules)

    def with_tower(self, names: WeightNames, tower: TowerSpec) -> WeightNames:
        return with_tower(names, tower, set(self.towers) - set(self.audio))


def with_tower(names: WeightNames, tower: TowerSpec, used: Collection[str]) -> WeightNames:
    """The `used` modules are no longer passed over."""
    modules = names.modules
    passed_over = tuple(name for name in modules.passed_over if name not in used)
    passed_over, renames = (*passed_over, *tower.unused), (*modules.renames, *tower.renames)
    return replace(names, modules=replace(modules, passed_over=passed_over, renames=renames))


_IDEFICS = "vision_model", "connector"
_LIGHTON = "vision_encoder", "vision_projection"
_LLAVA = "vision_tower", "multi_modal_projector"
_MUSE = "vision_tower", "vision_adapter", "vision_projection"
_QWEN = ("visual",)
_GEMMA4 = "vision_tower", "embed_vision", "audio_tower", "embed_audio"
_UNIFIED = "vision_embedder", "embed_vision", "embed_audio"

WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", _LLAVA, tied=True, vision=gemma3.gemma3),
    "gemma4": Wrapper("gemma4_text", _GEMMA4, tied=True, vision=gemma4.gemma4, audio=_GEMMA4[2:]),
    "gemma4_unified": Wrapper(
        "gemma4_unified_text", _UNIFIED, tied=True, vision=gemma4.gemma4_unified, audio=_UNIFIED[2:]
    ),
    "idefics3": Wrapper("llama", _IDEFICS, tied=False, vision=idefics3.idefics3),
    "lfm2_vl": Wrapper("lfm2", _LLAVA, tied=True, vision=lfm2_vl.lfm2_vl),
    "lfm3_vl": Wrapper("lfm3", _LLAVA, tied=True),
    "lighton_ocr": Wrapper("qwen3", _LIGHTON, tied=True, vision=pixtral.lighton_ocr),
    "llava": Wrapper("llama", _LLAVA, tied=False, vision=llava.llava),
    "mistral3": Wrapper("mistral", _LLAVA, tied=True, vision=pixtral.mistral3),
    "muse_glimmer": Wrapper("muse_glimmer_text", _MUSE, tied=False),
    "qwen2_5_vl": Wrapper(
        "qwen2_5_vl_text", _QWEN, tied=False, vision=qwen_vl.qwen2_5_vl, flat=True
    ),
    "qwen3_5": Wrapper("qwen3_5_text", _QWEN, tied=False, vision=qwen_vl.qwen3_5),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", _QWEN, tied=False, vision=qwen_vl.qwen3_5),
    "qwen3_vl": Wrapper("qwen3_vl_text", _QWEN, tied=False, vision=qwen_vl.qwen3_vl),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", _QWEN, tied=False, vision=qwen_vl.qwen3_vl),
    "qwen4": Wrapper("qwen4_text", _QWEN, tied=False),
    "qwen4_exp": Wrapper("qwen4_exp_text", _QWEN, tied=False),
    "qwen4_moe": Wrapper("qwen4_moe_text", _QWEN, tied=False),
    "smolvlm": Wrapper("llama", _IDEFICS, tied=False, vision=idefics3.idefics3),
}


def under_any_wrapper(modules: ModuleNames) -> ModuleNames:
    """For a text model that may have been taken out of a multimodal one, as in a GGUF file."""
    return _wrapped(modules, tuple(tower for each in WRAPPERS.values() for tower in each.towers))


def _wrapped(modules: ModuleNames, towers: tuple[str, ...]) -> ModuleNames:
    return replace(
        modules,
        renames=tuple(dict.fromkeys((*WRAPPED, *modules.renames))),
        passed_over=tuple(dict.fromkeys((*towers, *modules.passed_over))),
    )
