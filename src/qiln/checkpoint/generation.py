"""Reads generation_config.json: each setting is a rule, a recommendation, or named as unused."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from reprlib import repr as brief
from typing import Any

import msgspec

from qiln.checkpoint.layout import SAMPLING_SETTINGS
from qiln.errors import CheckpointError, UnsupportedError
from qiln.info import TokenRules
from qiln.progress import notice

_RULES = tuple(field.name for field in fields(TokenRules))
# With the value that turns each off. These would change even a greedy reply,
_REFUSED: dict[str, Any] = {
    "guidance_scale": 1,
    "force_words_ids": [],
    "constraints": [],
    "token_healing": False,
    "watermarking_config": {},
}
# and these are ways of searching, drawing and ending, which a request chooses for itself.
_PASSED_OVER: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": [],
    "typical_p": 1,
    "top_h": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_eos_token_id": [],
}
# Translators read these.
_OF_ENCODER_DECODERS = (
    "decoder_start_token_id", "alignment_heads", "is_multilingual", "lang_to_id", "task_to_id",
    "max_initial_timestamp_index", "no_timestamps_token_id", "prev_sot_token_id",
)  # fmt: skip
# config_overrides can change these, as it does the settings of config.json.
OVERRIDABLE = frozenset({"eos_token_id", *_RULES, *_REFUSED})
_LARGEST = 1e9  # of a bias; with the other limits, it keeps every logit finite in float32
_MOST_STOP_STRINGS, _LONGEST_STOP_STRING = 32, 1024


def generation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a checkpoint from before generation_config.json, or of a model in memory."""
    inner = config.get("text_config")
    parts = (inner if isinstance(inner, Mapping) else {}), config
    known = (*SAMPLING_SETTINGS, *_RULES, *_REFUSED, *_PASSED_OVER, *_OF_ENCODER_DECODERS)
    found = {key: part[key] for part in parts for key in known if part.get(key) is not None}
    if isinstance(biases := found.get("sequence_bias"), Mapping):  # with tuples as its keys
        found["sequence_bias"] = list(biases.items())
    return found


def token_rules(given: Mapping[str, Any], eos_ids: tuple[int, ...]) -> TokenRules | None:
    """None if it asks for nothing."""
    for key in _turned_on(given, _REFUSED):
        raise UnsupportedError(
            f"generation_config.json has {key} = {brief(given[key])}, which is not supported; "
            f"to answer without it, pass config_overrides={{{key!r}: None}}"
        )
    if given.get("num_beams") not in (None, 1):
        notice("Beam search is not used, though generation_config.json asks for it (num_beams).")
    if unused := [key for key in _turned_on(given, _PASSED_OVER) if key != "num_beams"]:
        notice(f"Passing over {', '.join(unused)} of generation_config.json, which Qiln lacks.")
    stated = {key: given[key] for key in _RULES if given.get(key) is not None}
    if isinstance(stated.get("stop_strings"), str):
        stated["stop_strings"] = [stated["stop_strings"]]
    try:
        rules = msgspec.convert(stated, TokenRules)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"generation_config.json is damaged: {error}; mend it") from error
    # As in transformers, a bad word cannot be the end of a reply, and a sequence's last bias wins.
    biases = dict(rules.sequence_bias)
    banned = [ids for ids in rules.bad_words_ids if len(ids) != 1 or ids[0] not in eos_ids]
    banned += [ids for ids, bias in biases.items() if bias == -math.inf]  # which JSON lacks
    rules = replace(
        rules,
        bad_words_ids=tuple(banned),
        sequence_bias=tuple((ids, bias) for ids, bias in biases.items() if bias != -math.inf),
        min_length=0 if "min_new_tokens" in stated else rules.min_length,
    )
    if unsound := _unsound_rule(rules):
        raise CheckpointError(
            f"generation_config.json has {unsound} = {brief(given.get(unsound))}, which is empty "
            "or out of range; mend it"
        )
    return None if rules == TokenRules() else rules


def _unsound_rule(rules: TokenRules) -> str | None:
    """The name of the first that is."""
    start, factor = rules.exponential_decay_length_penalty or (0, 1.0)
    stops = rules.stop_strings
    sound = {
        "bad_words_ids": all(rules.bad_words_ids),
        "sequence_bias": all(ids and abs(bias) <= _LARGEST for ids, bias in rules.sequence_bias),
        "encoder_repetition_penalty": 1e-3 <= rules.encoder_repetition_penalty <= 1e3,
        "exponential_decay_length_penalty": start >= 0 and 0 < factor < math.inf,
        "stop_strings": len(stops) <= _MOST_STOP_STRINGS
        and all(0 < len(stop) <= _LONGEST_STOP_STRING for stop in stops),
    }
    return next((name for name, is_sound in sound.items() if not is_sound), None)


def _turned_on(given: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    return [key for key, off in settings.items() if given.get(key) not in (None, off)]
