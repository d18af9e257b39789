"""From the fields that all protocols share to a `Sampling`."""

from collections.abc import Mapping
from typing import Any

from qiln.engine.sampling.settings import SAMPLING_NAMES, Sampling
from qiln.serve.bodies import GenerationBody
from qiln.serve.errors import ApiError
from qiln.serve.service import ServedModel

_FORMATS = ("json_schema", "regex", "choices")
_SHARED = [name for name in GenerationBody.model_fields if name in SAMPLING_NAMES]


def read_sampling(body: GenerationBody, served: ServedModel, **own: Any) -> Sampling:
    """`own` holds the settings that each protocol spells in its own way."""
    formats = [name for name in _FORMATS if own.get(name) is not None]
    if len(formats) > 1:
        message = "response_format, regex and choices cannot be combined. Give one of them."
        raise ApiError(400, message, param=formats[-1])
    for name in ("stop", "stop_token_ids"):
        if own.get(name) and formats:
            message = f"{name} could cut a structured reply short. Leave it out."
            raise ApiError(400, message, param=name)
    defaults = {name: getattr(body, name) for name in _SHARED}
    asked = {name: value for name, value in defaults.items() if name in body.model_fields_set}
    asked |= {name: value for name, value in own.items() if _is_given(name, value)}
    return sampling_for(served, asked, defaults)


def sampling_for(
    served: ServedModel, asked: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Sampling:
    """The request comes first, then the operator, then the checkpoint, and last the protocol."""
    chosen = dict(served.model.offer.sampling)
    if any(name in asked for name in _FORMATS):
        chosen.pop("stop", None)
    chosen |= asked
    settings = {**defaults, **chosen}
    if settings["temperature"] and settings["top_p"]:  # a greedy answer owes the checkpoint nothing
        settings = {**defaults, **served.model.recommended, **chosen}
    if not settings["top_p"]:
        settings.update(temperature=0, top_p=1)
    return Sampling(**{**settings, "top_k": max(settings["top_k"], 0)})


def _is_given(name: str, value: Any) -> bool:
    return bool(value) if name == "stop" else value is not None
