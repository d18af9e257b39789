"""`include_sampler`: a program that chooses its next tokens, by settings that are tensors.

The caller supplies the random numbers, one for each rank, so the engine's sampler cannot serve.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from QEfficient._keywords import is_on
from qiln.errors import EngineError, OptionError, RequestError
from qiln.inputs import whole_number
from qiln.progress import notice
from qiln.targets.fixed.session import Session, View
from qiln.targets.fixed.signature import PADDING, RETAINED, Array, Binding, Signature

ACCEPTED, TOKENS, PROBS = "last_accepted_output_tokens", "next_tokens", "probs"
MASKS = "token_bitmasks"
_SEEN, _GENERATED = "past_repetition_penalty_buffer", "past_presence_penalty_buffer"
# The wide bounds keep every adjusted logit finite.
_RANGES = {
    "repetition_penalties": (1e-3, 1e3),
    "presence_penalties": (-100.0, 100.0),
    "temperatures": (0.0, 1e4),
    "top_ks": (-1, np.inf),
    "top_ps": (0.0, 1.0),
    "min_ps": (0.0, 1.0),
    "random_numbers": (0.0, 1.0),
}
_ASK = 'qaic_config={"include_sampler": True}'


@dataclass(frozen=True)
class SamplerSettings:
    return_pdfs: bool = False
    include_guided_decoding: bool = False
    max_top_k_ids: int = 512

    def __post_init__(self) -> None:
        most = whole_number("max_top_k_ids", self.max_top_k_ids, OptionError, 1)
        object.__setattr__(self, "max_top_k_ids", most)

    @property
    def parameters(self) -> list[str]:
        """The names in `sampling_params`."""
        return [*_RANGES, *[MASKS] * bool(self.include_guided_decoding)]


def take_sampler(qaic_config: dict[str, Any]) -> SamplerSettings | None:
    """Removes the sampler's keys."""
    popped = {each.name: qaic_config.pop(each.name, None) for each in fields(SamplerSettings)}
    given = {name: x for name, x in popped.items() if is_on(x)}
    if qaic_config.pop("include_sampler", None):
        return SamplerSettings(**given)
    if given:
        notice(f"no effect without include_sampler: {', '.join(given)}")
    return None


def checked_params(
    sampler: SamplerSettings | None,
    signature: Signature,
    include_sampler: bool | None = None,
    sampling_params: Mapping[str, Any] | None = None,
    **switches: bool | None,
) -> Mapping[str, Any]:
    """A call's `sampling_params`, if they suit the package. Empty where it has no sampler."""
    params, extras = sampling_params or {}, [name for name in switches if switches[name]]
    if sampler is None:
        if include_sampler:
            raise OptionError(
                f"include_sampler=True, but the package has no sampler; make the model with {_ASK}"
            )
        if idle := extras + ["sampling_params"] * bool(params):
            notice(f"no effect without include_sampler: {', '.join(idle)}")
        return {}
    if not include_sampler:
        raise OptionError("the package has a sampler; pass include_sampler and sampling_params")
    for name in extras:
        if not getattr(sampler, name):
            raise OptionError(f"the package was compiled without {name}; add it to qaic_config")
    if params.keys() != set(sampler.parameters):
        raise OptionError(
            f"sampling_params must have {', '.join(sampler.parameters)}; "
            f"it has {', '.join(params) or 'nothing'}"
        )
    for name, value in params.items():
        if list(np.shape(value)) != (dims := signature.dims(name, -1)):
            raise OptionError(
                f"sampling_params[{name!r}] must have the shape {dims}, with a row for each slot, "
                f"not {list(np.shape(value))}"
            )
    return params


class WithSampler(View):
    def __init__(self, inner: Session, settings: SamplerSettings) -> None:
        super().__init__(inner, _with_sampler(inner.signature, settings))
        self._settings = settings
        self._marks = {x: np.zeros(self.signature.dims(x), bool) for x in (_SEEN, _GENERATED)}

    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        rows = np.flatnonzero((inputs["position_ids"] != PADDING).any(1))
        self._check(inputs, rows)
        plain = self.inner.signature
        results = self.inner.run(
            {name: array for name, array in inputs.items() if name in plain.inputs},
            {"logits", *(name for name in outputs if name in plain.outputs)},
        )
        self._marks |= {name: inputs[name].copy() for name in self._marks if name in inputs}
        logits = results["logits"]
        tokens, probs = np.zeros((len(logits), 1, 1), np.int64), np.zeros(logits.shape, np.float32)
        for row in rows:
            own = {name: inputs[name][row] for name in self.signature.feeds}
            slot = int(own["batch_index"][0]) if "batch_index" in own else int(row)
            scores = _penalised(logits[row, 0], own, *self._mark(slot, own))
            ids, weights, tokens[row] = _draw(scores, own)
            probs[row, 0, ids] = weights
        results |= {TOKENS: tokens, PROBS: probs}
        kept = {name + RETAINED: marks for name, marks in self._marks.items()}
        return {name: kept[name].copy() if name in kept else results[name] for name in outputs}

    def _check(self, inputs: Mapping[str, Array], rows: Array) -> None:
        last = self.signature.dims("logits")[-1] - 1
        for name, (low, high) in {**_RANGES, ACCEPTED: (PADDING, last)}.items():
            values = inputs[name][rows]
            if not ((values >= low) & (values <= high)).all():
                raise RequestError(f"{name} holds NaN, or a value outside {low:g} to {high:g}")
        if MASKS in inputs and not inputs[MASKS][rows].any(1).all():
            raise RequestError(f"a row of {MASKS} allows no token; set at least one to True")

    def _mark(self, slot: int, row: Mapping[str, Array]) -> tuple[Array, Array]:
        """The tokens that the slot has seen, and those of them that it generated."""
        seen, generated = self._marks[_SEEN][slot], self._marks[_GENERATED][slot]
        real = row["position_ids"] != PADDING
        if 0 in row["position_ids"]:
            seen[:] = generated[:] = False
        seen[row["input_ids"][real]] = True
        if len(real) > 1:  # a prefill
            generated[:] = False
        elif (accepted := row[ACCEPTED][0]) != PADDING:
            seen[accepted] = generated[accepted] = True
        return seen, generated


def _penalised(logits: Array, row: Mapping[str, Array], seen: Array, generated: Array) -> Array:
    if not np.isfinite(logits.max()):
        raise EngineError("the model gave NaN or infinite logits; its values may overflow float16")
    scores, penalty = logits.copy(), row["repetition_penalties"]
    repeats = scores[seen]
    scores[seen] = np.where(repeats < 0, repeats * penalty, repeats / penalty)
    scores[generated] -= row["presence_penalties"]
    return np.where(row[MASKS], scores, -np.inf) if MASKS in row else scores


def _draw(scores: Array, row: Mapping[str, Array]) -> tuple[Array, Array, int]:
    """The tokens that pass the filters, their probabilities, and the one that is chosen."""
    numbers = row["random_numbers"][::-1].astype(np.float64)  # the best token takes the last
    temperature, top_k = float(row["temperatures"][0]), int(row["top_ks"][0])
    count = min(top_k if top_k > 0 else len(numbers), len(numbers), len(scores))
    ids = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    ids = ids[np.argsort(-scores[ids], kind="stable")[:count]]
    scaled = (scores[ids].astype(np.float64) - scores[ids[0]]) / (temperature or 1.0)
    weights = np.exp(scaled)
    before = (weights.cumsum() - weights) / weights.sum()
    passed = (before < row["top_ps"]) & (weights >= row["min_ps"]) & (weights > 0)
    kept = max(int(passed.sum()), 1)
    with np.errstate(divide="ignore"):
        noisy = scaled[:kept] - np.log(-np.log(numbers[:kept]))  # the Gumbel-max trick
    token = int(ids[noisy.argmax() if temperature else 0])
    return ids[:kept], weights[:kept] / weights[:kept].sum(), token


def _with_sampler(plain: Signature, settings: SamplerSettings) -> Signature:
    slots, vocabulary = plain.dims("input_ids", -1)[0], plain.dims("logits")[-1]
    widths = {"random_numbers": settings.max_top_k_ids, MASKS: vocabulary}
    types = {"top_ks": "int32", MASKS: "bool"}

    def tensors(rows: int, length: int) -> dict[str, tuple[np.dtype[Any], list[int]]]:
        added = {ACCEPTED: ("int64", [rows, length]), TOKENS: ("int64", [rows, 1, 1])}
        for name in settings.parameters:
            added[name] = types.get(name, "float32"), [rows, widths.get(name, 1)]
        for name in (_SEEN, _GENERATED):
            added[name] = added[name + RETAINED] = "bool", [slots, vocabulary]
        if settings.return_pdfs:
            added[PROBS] = "float32", [rows, 1, vocabulary]
        return {name: (np.dtype(kind), dims) for name, (kind, dims) in added.items()}

    each = [tensors(*plain.dims("input_ids", n)) for n in range(len(plain.allowed_shapes))]
    inputs = {ACCEPTED, _SEEN, _GENERATED, *settings.parameters}
    bindings = (
        Binding(name, index, dtype, name in inputs, tuple(dims))
        for index, (name, (dtype, dims)) in enumerate(each[0].items(), len(plain.bindings))
    )
    allowed = tuple(
        (*shapes, *((dtype.itemsize, dims) for dtype, dims in added.values()))
        for shapes, added in zip(plain.allowed_shapes, each, strict=True)
    )
    return replace(plain, bindings=(*plain.bindings, *bindings), allowed_shapes=allowed)
