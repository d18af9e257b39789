"""Decides from config.json alone whether a model can be exported, before any weight is fetched."""

from collections.abc import Mapping
from typing import Any

from qiln.checkpoint.overrides import overridden, own_names
from qiln.errors import OptionError
from qiln.models import Translation, translate
from qiln.progress import notice
from qiln.wording import suggestion

_NEARLY_THE_SAME = 0.8


def vetted_translation(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Translation:
    translation = translate(overridden(config, overrides))
    for setting in _idle(translation, config, overrides):
        hint = suggestion(setting, translation.settings, _NEARLY_THE_SAME)
        if hint and setting not in config:
            raise OptionError(f"the config has no setting {setting!r} to override{hint}")
    return translation


def report_idle_overrides(
    translation: Translation, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    for setting in _idle(translation, config, overrides):
        notice(f"the config override {setting!r} has no effect on this model")


def _idle(
    translation: Translation, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> list[str]:
    counted = {*translation.settings, "eos_token_id"}
    return [name for name in overrides if not counted & {name, *own_names(name, config)}]
