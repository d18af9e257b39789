"""Where the image class's weights come from, and the settings of its processor."""

from contextlib import suppress
from typing import Any

from QEfficient._errors import UsageError, optional_library
from QEfficient._target import PathLike
from QEfficient.transformers.models._origin import Origin, take_origin
from qiln import pipeline
from qiln.checkpoint.layout import IMAGE_PROCESSOR
from qiln.errors import CheckpointError


def seeing_origin(model: Any) -> Origin:
    """A model in memory has the processor of the checkpoint that it came from, or a usual one."""
    from QEfficient._pictures import usual_processor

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
    """A tower that `config=` has changed, as by cutting it short, is built by transformers."""
    config = kwargs.get("config")
    origin = take_origin(name, kwargs)
    if config is None or "vision_config" not in origin.overrides:
        return origin
    with origin.reading():
        folder = pipeline.recipe_for(origin.model, hub=origin.hub).folder
    transformers = optional_library("transformers")
    stored = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    stored.vision_config = config.vision_config
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=stored, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"config asks for {missing[0]}, which {name} lacks; ask for less")
    others = {key: value for key, value in origin.overrides.items() if key != "vision_config"}
    return Origin(model, overrides={**seeing_origin(model).overrides, **others})
