"""The fields of a request for a transcription or a translation."""

from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from starlette.datastructures import FormData, UploadFile

from qiln.serve.errors import ApiError
from qiln.serve.log import passing_over
from qiln.wording import suggestion

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_SWITCH = ("true", "false")
_KNOWN = (
    "file", "model", "language", "languages", "prompt", "keywords", "temperature", "stream",
    "response_format", "timestamp_granularities", "include", "chunking_strategy", "skip_silence",
)  # fmt: skip
_REFUSED = {
    "known_speaker_names": "Speakers are not told apart here.",
    "known_speaker_references": "Speakers are not told apart here.",
    "chunking_strategy": "Recordings are always cut at their pauses; send 'auto'.",
}
_NEARLY_THE_SAME = 0.85


@dataclass(frozen=True)
class Asked:
    file: UploadFile
    model: str | None
    settings: dict[str, Any]  # the keywords of `LLM.transcribe`
    format: str
    granularities: list[str]
    logprobs: bool
    stream: bool


def read_form(form: FormData, task: str) -> Asked:
    file = form.get("file")
    if not isinstance(file, UploadFile):
        message = "Send the recording as a file named 'file', as in curl -F file=@talk.mp3."
        raise ApiError(400, message, param="file")
    fields = _Fields(form)
    format = fields.one("response_format", _FORMATS) or "json"
    granularities = fields.all("timestamp_granularities", ("segment", "word"))
    if "word" in granularities and format != "verbose_json":
        message = "The times of words need response_format=verbose_json."
        raise ApiError(400, message, param="timestamp_granularities")
    stream = fields.one("stream", _SWITCH) == "true"
    logprobs = bool(fields.all("include", ("logprobs",)))
    if logprobs and not (stream or format.endswith("json")):
        raise ApiError(400, "logprobs need response_format=json.", param="include")
    if len(languages := {*fields.all("language"), *fields.all("languages")}) > 1:
        message = "Name one language, or none to have it detected."
        raise ApiError(400, message, param="language")
    fields.one("chunking_strategy", ("auto",))
    try:
        temperature = float(fields.one("temperature") or 0)
    except ValueError:
        raise ApiError(400, "temperature must be a number.", param="temperature") from None
    settings = {
        "task": task,
        "language": next(iter(languages), None),
        "prompt": " ".join([*fields.all("prompt"), ", ".join(fields.all("keywords"))]),
        "timestamps": "word" if "word" in granularities else "segment",
        "temperature": temperature or None,  # to OpenAI, 0 means the fallback
        "skip_silence": fields.one("skip_silence", _SWITCH) != "false",
    }
    return Asked(file, fields.one("model"), settings, format, granularities, logprobs, stream)


class _Fields:
    """An empty field counts as left out, and a list's name may end in []."""

    def __init__(self, form: FormData) -> None:
        self._values: dict[str, list[str]] = {}
        for key, value in form.multi_items():
            name = key.removesuffix("[]")
            if name in _KNOWN:
                if isinstance(value, str) and value:
                    self._values.setdefault(name, []).append(value)
            elif why := _REFUSED.get(name.partition("[")[0]):
                raise ApiError(400, why, param=key, code="unsupported_parameter")
            elif hint := suggestion(name, _KNOWN, _NEARLY_THE_SAME):
                raise ApiError(400, f"There is no field {brief(name)}{hint}", param=key)
            else:
                passing_over("the field", name)

    def all(self, name: str, choices: tuple[str, ...] = ()) -> list[str]:
        values = self._values.get(name, [])
        for value in values if choices else ():
            if value.lower() not in choices:
                message = f"{name} must be {' or '.join(choices)}, not {brief(value)}."
                raise ApiError(400, message, param=name)
        return [value.lower() for value in values] if choices else values

    def one(self, name: str, choices: tuple[str, ...] = ()) -> str | None:
        if len(values := set(self.all(name, choices))) > 1:
            raise ApiError(400, f"{name} is given twice. Give it once.", param=name)
        return next(iter(values), None)
