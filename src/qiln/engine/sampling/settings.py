"""The settings of one request."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real
from reprlib import repr as brief
from typing import Any

from qiln.engine.sampling.token_sets import LogitBias, StopTokens
from qiln.errors import RequestError
from qiln.inputs import whole_number
from qiln.record import Record
from qiln.series import as_list
from qiln.wording import suggestion

DEFAULT_MAX_TOKENS = 8192  # so that a model which never stops does not fill a long context
MAX_ALTERNATIVES = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

_whole = partial(whole_number, error=RequestError)

# The wide bounds keep every adjusted logit finite in float32.
_REAL_RANGES = {
    "temperature": (0.0, 1e4),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (1e-3, 1e3),
    "presence_penalty": (-100.0, 100.0),
    "frequency_penalty": (-100.0, 100.0),
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sampling(Record):
    """How to choose tokens and when to stop. The default is greedy."""

    max_tokens: int | None = None  # None: DEFAULT_MAX_TOKENS
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()  # besides the model's own
    ignore_eos: bool = False  # the model's own stop tokens become ordinary ones
    repetition_penalty: float = 1.0  # over the prompt and the output
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    logit_bias: Mapping[int, float] | None = None  # -inf bans a token
    logprobs: int | None = None  # 0: of each token; N: of the N likeliest as well
    top_logprobs: int = 0  # the same N, under OpenAI's name
    prompt_logprobs: int | None = None  # as `logprobs`
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None  # the reply is one of these texts
    min_tokens: int = 0  # no stop token or stop string ends the reply before this many
    reasoning_budget: int | None = None  # the most tokens of thinking, in a conversation

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: _real(name, getattr(self, name), *bounds) for name, bounds in _REAL_RANGES.items()
        }
        checked.update(
            top_k=_whole("top_k", self.top_k),
            stop=_stop_strings(as_list(self.stop)),
            stop_token_ids=StopTokens.parse(self.stop_token_ids),
            logit_bias=None if self.logit_bias is None else LogitBias.parse(self.logit_bias),
            choices=_choices(as_list(self.choices)),
            min_tokens=_whole("min_tokens", self.min_tokens),
            logprobs=_alternatives("logprobs", self.logprobs),
            top_logprobs=_whole("top_logprobs", self.top_logprobs, high=MAX_ALTERNATIVES),
            prompt_logprobs=_alternatives("prompt_logprobs", self.prompt_logprobs),
        )
        if self.max_tokens is not None:
            checked["max_tokens"] = _whole("max_tokens", self.max_tokens)
            if checked["min_tokens"] > checked["max_tokens"]:
                raise RequestError(
                    f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}"
                )
        if self.reasoning_budget is not None:
            checked["reasoning_budget"] = _whole("reasoning_budget", self.reasoning_budget)
        if self.seed is not None:
            checked["seed"] = _whole("seed", self.seed, low=-math.inf)
        if not isinstance(self.ignore_eos, bool):
            raise RequestError(f"ignore_eos must be true or false, not {brief(self.ignore_eos)}")
        if self.json_schema is not None and self.regex is not None:
            raise RequestError("give json_schema or regex, not both")
        if checked["choices"] and (self.json_schema is not None or self.regex is not None):
            raise RequestError("choices cannot be combined with json_schema or regex")
        self.__dict__.update(checked)

    @property
    def token_limit(self) -> int:
        if self.max_tokens is not None:
            return self.max_tokens
        return max(DEFAULT_MAX_TOKENS + (self.reasoning_budget or 0), self.min_tokens)

    @property
    def is_structured(self) -> bool:
        return self.json_schema is not None or self.regex is not None or bool(self.choices)

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Sampling":
        """Like `Sampling(**settings)`, but refuses a misspelt name with the nearest right one."""
        for name in settings:
            if name not in SAMPLING_NAMES:
                hint = suggestion(str(name), SAMPLING_NAMES)
                raise RequestError(f"unknown setting {brief(name)}{hint}")
        return cls(**settings)


SAMPLING_NAMES = tuple(field.name for field in fields(Sampling))


def _real(name: str, value: Any, low: float, high: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and low <= value <= high:
        return float(value)
    raise RequestError(f"{name} must be a number from {low:g} to {high:g}, not {brief(value)}")


def _alternatives(name: str, value: object) -> int | None:
    if value is None or value is False:
        return None
    return 0 if value is True else _whole(name, value, high=MAX_ALTERNATIVES)


def _stop_strings(value: object) -> tuple[str, ...]:
    stops = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(s, str) and s for s in stops):
        raise RequestError(f"stop must be a text or a list of them, none empty: {brief(value)}")
    if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise RequestError(
            f"stop takes at most {MAX_STOP_STRINGS} texts of {MAX_STOP_LENGTH} characters each"
        )
    return tuple(stops)


def _choices(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, list | tuple) and value and all(isinstance(c, str) and c for c in value):
        return tuple(value)
    raise RequestError(f"choices must be a list of texts, none empty: {brief(value)}")
