"""Decides from config.json alone whether a model can be exported, before any weight is fetched."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from qiln.checkpoint.overrides import overridden, own_names
from qiln.errors import OptionError, QilnError, UnsupportedError
from qiln.models import Translation, translate
from qiln.progress import notice
from qiln.wording import suggestion

_NEARLY_THE_SAME = 0.85


def vetted_translation(
    name: str, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Translation:
    config = overridden(config, overrides)
    if quantisation := config.get("quantization_config") or config.get("quantization"):
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
        raise UnsupportedError(
            f"{name} is pre-quantised ({method or 'see its config.json'}), which Qiln does not "
            "read; use the model's original release, with --weights int4 or mxfp6"
        )
    try:
        return translate(config)
    except UnsupportedError as error:
        # Many models name code of their own, although transformers and Qiln have the family.
        if not config.get("auto_map"):
            raise
        raise UnsupportedError(
            f"{name} needs remote code (auto_map), which Qiln never runs: {error}"
        ) from error


def report_idle_overrides(
    name: str, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    """An override that the config lacks and that changes nothing is likely a slip."""
    for setting in overrides:
        if own_names(setting, config) or setting == "eos_token_id":
            continue
        others = {k: v for k, v in overrides.items() if k != setting}
        idle = False
        with suppress(QilnError):
            without = vetted_translation(name, config, others)
            idle = without.spec == vetted_translation(name, config, overrides).spec
        if idle and (hint := suggestion(setting, config, _NEARLY_THE_SAME)):
            raise OptionError(f"{name} has no setting {setting!r} to override{hint}")
        if idle:
            notice(f"the config override {setting!r} has no effect on {name}")
