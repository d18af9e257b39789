"""Where the image class's weights come from, and the settings of its processor."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from QEfficient._errors import UsageError, optional_library
from QEfficient._pictures import usual_processor
from QEfficient._target import PathLike
from QEfficient.transformers.models._origin import Origin, take_origin
from qiln import pipeline
from qiln.checkpoint.layout import IMAGE_PROCESSOR
from qiln.errors import CheckpointError


def seeing_origin(model: Any) -> Origin:
    """A model in memory has the processor of the checkpoint that it came from, or a usual one."""
    config: Any = getattr(model, "config", None)
    if getattr(config, "vision_config", None) is None:
        raise UsageError(
            f"a {type(model).__name__} has no vision tower; wrap a model from transformers' "
            "AutoModelForImageTextToText"
        )
    settings = None
    if name := getattr(model, "name_or_path", None):
        with suppress(OSError):
            processors = optional_library("transformers").ImageProcessingMixin
            settings = processors.get_image_processor_dict(name)[0]
    return Origin(model, overrides={IMAGE_PROCESSOR: settings or usual_processor(config.to_dict())})


def take_seeing_origin(name: PathLike, kwargs: dict[str, Any]) -> Origin:
    config = kwargs.get("config")
    origin = take_origin(name, kwargs)
    with origin.reading():
        recipe = pipeline.recipe_for(origin.model, hub=origin.hub)
        stored = {} if recipe.is_gguf else recipe.checkpoint.config
    if config is not None and "vision_config" in origin.overrides:
        return _with_tower_of(config, origin, recipe.folder)
    if not stored.get("vision_config") or IMAGE_PROCESSOR in stored:
        return origin
    whole = _config_in(recipe.folder).to_dict()
    return replace(origin, overrides={IMAGE_PROCESSOR: usual_processor(whole), **origin.overrides})


def _config_in(folder: Path) -> Any:
    auto = optional_library("transformers").AutoConfig
    return auto.from_pretrained(folder, trust_remote_code=False)


def _with_tower_of(config: Any, origin: Origin, folder: Path) -> Origin:
    """A tower that `config=` has changed, as by cutting it short, is built by transformers."""
    transformers, stored = optional_library("transformers"), _config_in(folder)
    stored.vision_config = config.vision_config
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=stored, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"config asks for {missing[0]}, which the tower lacks; ask for less")
    others = {key: value for key, value in origin.overrides.items() if key != "vision_config"}
    return Origin(model, overrides={**seeing_origin(model).overrides, **others})
