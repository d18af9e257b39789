"""From the fields that all protocols share to a `Sampling`."""

from typing import Any

from qiln.engine.sampling.settings import SAMPLING_NAMES, Sampling
from qiln.serve.bodies import GenerationBody
from qiln.serve.errors import ApiError
from qiln.serve.service import ServedModel

_SHARED = [name for name in GenerationBody.model_fields if name in SAMPLING_NAMES]


def read_sampling(body: GenerationBody, served: ServedModel, **own: Any) -> Sampling:
    """`own` holds the settings that each protocol spells in its own way."""
    settings = {name: getattr(body, name) for name in _SHARED}
    if body.temperature and body.top_p:  # a greedy request's answer owes nothing to the checkpoint
        recommended = served.model.recommended
        settings.update({k: v for k, v in recommended.items() if k not in body.model_fields_set})
    if not settings["top_p"]:
        settings.update(temperature=0, top_p=1)
    settings["top_k"] = max(settings["top_k"], 0)
    formats = [name for name in ("json_schema", "regex", "choices") if own.get(name) is not None]
    if len(formats) > 1:
        message = "response_format, regex and choices cannot be combined. Give one of them."
        raise ApiError(400, message, param=formats[-1])
    for name in ("stop", "stop_token_ids"):
        if own.get(name) and formats:
            message = f"{name} could cut a structured reply short. Leave it out."
            raise ApiError(400, message, param=name)
    return Sampling(**settings, **own)
