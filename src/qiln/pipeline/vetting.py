"""Decides from config.json alone whether a model can be exported, before any weight is fetched."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qiln.checkpoint.generation import OVERRIDABLE
from qiln.checkpoint.overrides import overridden, own_names
from qiln.checkpoint.source import Checkpoint
from qiln.errors import CheckpointError, OptionError, QilnError, UnsupportedError
from qiln.models import Translation, translate
from qiln.models.config import Config
from qiln.models.translation import remote_code
from qiln.progress import notice, warn
from qiln.wording import suggestion

if TYPE_CHECKING:
    from qiln.graph.ops import BlockModel

_NEARLY_THE_SAME = 0.8


def vetted_translation(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Translation:
    translation = translate(overridden(config, overrides))
    for setting in _idle(translation, config, overrides):
        hint = suggestion(setting, translation.settings, _NEARLY_THE_SAME)
        if hint and setting not in config:
            raise OptionError(f"the config has no setting {setting!r} to override{hint}")
    return translation


def assembled(
    translation: Translation,
    checkpoint: Checkpoint,
    assemble: "Callable[[Translation], BlockModel]",
) -> "BlockModel":
    """A multimodal checkpoint whose tower is missing, or does not fit, still answers text."""
    if translation.tower is not None:
        text = translate(checkpoint.config, no_pictures="its checkpoint has no weights for a tower")
        kept = translation.names.modules.passes_over
        if all(kept(key) for key in filter(text.names.modules.passes_over, checkpoint.tensors)):
            translation = text
    if checkpoint.no_pictures:
        translation = replace(translation, no_pictures=checkpoint.no_pictures)
    try:
        model = assemble(translation)
    except (CheckpointError, UnsupportedError) as error:
        if translation.tower is None:
            raise
        model = assemble(translate(checkpoint.config, no_pictures=str(error)))
    if target := remote_code(Config(checkpoint.config)):
        notice(f"Running the family of that name, and not the checkpoint's own code for {target}.")
    if model.info.no_pictures:
        notice(f"This model will take no pictures: {model.info.no_pictures}.")
    return model


def report_idle_overrides(
    translation: Translation, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    unread = _idle(translation, config, overrides)
    for setting in overrides:
        if setting in unread or _is_outranked(setting, translation, config, overrides):
            warn(f"the config override {setting!r} has no effect on this model")


def _is_outranked(
    setting: str, translation: Translation, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> bool:
    """It changes the config but not the model, as `rope_theta` does beside RoPE by layer type."""
    without = overridden(config, {k: v for k, v in overrides.items() if k != setting})
    if setting in (*OVERRIDABLE, "pictures", "sentence_transformers") or without == overridden(
        config, overrides
    ):
        return False
    try:
        return translate(without) == translation
    except QilnError:  # the override is what makes the config acceptable
        return False


def _idle(
    translation: Translation, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> list[str]:
    counted = {*translation.settings, *OVERRIDABLE}
    return [name for name in overrides if not counted & {name, *own_names(name, config)}]
