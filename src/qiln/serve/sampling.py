"""From the fields that both kinds of completion share to a `Sampling`."""

from typing import Any

from qiln.engine.sampling import Sampling
from qiln.serve.errors import ApiError
from qiln.serve.protocol import GenerationBody, JsonObject


def response_schema(body: GenerationBody) -> JsonObject | None:
    wanted = body.response_format
    if wanted.json_schema is not None:
        return wanted.json_schema.schema_
    return {"type": "object"} if wanted.type == "json_object" else None


def read_sampling(body: GenerationBody, json_schema: JsonObject | None, **own: Any) -> Sampling:
    """`own` holds the settings that each endpoint spells in its own way."""
    if json_schema is not None and body.regex is not None:
        message = "regex cannot be combined with response_format, or with a tool that is enforced."
        raise ApiError(400, message, param="regex")
    for name in ("stop", "stop_token_ids"):
        if getattr(body, name) and (json_schema is not None or body.regex is not None):
            message = f"{name} could cut a structured reply short. Leave it out."
            raise ApiError(400, message, param=name)
    return Sampling(
        temperature=body.temperature if body.top_p else 0,
        top_p=body.top_p or 1,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        seed=body.seed,
        stop=body.stop or (),
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        json_schema=json_schema,
        regex=body.regex,
        **own,
    )
