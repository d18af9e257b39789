"""From a transformers processor's output to prompts. Each family's arrays have a module here."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from QEfficient._errors import NotOfferedError, ProcessorOutputError
from QEfficient._pictures.arrays import AS_GIVEN, Arrays
from qiln.engine.requests.pictures import source_of
from qiln.info import ModelInfo, PictureInfo
from qiln.media.families import family_of
from qiln.media.tiles import Rows, Tile
from qiln.progress import notice
from qiln.prompt import Prompt, Source, Span

# Each is named as its module in `qiln.media.families`, and lists its model types.
_FAMILIES = {
    "clip": ("llava",),
    "gemma3": ("gemma3",),
    "gemma4": ("gemma4", "gemma4_unified"),
    "idefics3": ("idefics3", "smolvlm"),
    "lfm2_vl": ("lfm2_vl",),
    "lighton_ocr": ("lighton_ocr",),
    "pixtral": ("mistral3",),
    "qwen_vl": ("qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
}
_OTHER_MEDIA = ("pixel_values_videos", "input_features", "inputs_embeds")


class Family(Protocol):
    def processor_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """For a model that has no preprocessor_config.json."""

    def runs(self, arrays: Arrays, settings: Any) -> Iterator[Rows]:
        """Of the whole batch, in the order of their placeholders."""


def usual_processor(config: Mapping[str, Any]) -> dict[str, Any]:
    """The tower's own sizes. They are enough for arrays that a processor has made."""
    kind = config["model_type"]
    name = next((name for name, kinds in _FAMILIES.items() if kind in kinds), kind)
    return _family(name).processor_settings(config) | {"guessed": True}


def _family(name: str) -> Family:
    if name not in _FAMILIES:
        known = ", ".join(kind for kinds in _FAMILIES.values() for kind in kinds)
        raise NotOfferedError(
            f"the output of a {name!r} processor is not read, only that of {known}; "
            "give qiln.LLM the checkpoint and the pictures themselves"
        )
    return import_module(f"{__name__}.{name}")


def read_prompts(inputs: Any, info: ModelInfo, placeholder: int) -> list[Prompt]:
    """One for each row, without its padding."""
    if not isinstance(inputs, Mapping):
        raise ProcessorOutputError("inputs must be a processor's output, with input_ids")
    arrays = Arrays(inputs)
    for name in filter(arrays.has, _OTHER_MEDIA):
        raise NotOfferedError(f"{name} is refused: only texts and pictures are read")
    if arrays.has("position_ids"):
        notice("position_ids has no effect: positions follow from the tokens and the pictures")
    ids = arrays.integers("input_ids", None, None)
    mask = arrays.integers("attention_mask", *ids.shape) if arrays.has("attention_mask") else None
    runs: Iterator[Rows] = iter(())
    if arrays.has("pixel_values") or placeholder in ids:
        if info.pictures is None:
            raise ProcessorOutputError(
                "the inputs have a picture, but the package has no tower; compile it without "
                "skip_vision"
            )
        settings = replace(family_of(info.pictures)[1], scaling=AS_GIVEN)
        runs = _family(info.pictures.family).runs(arrays, settings)
    rows = ids if mask is None else map(np.compress, mask != 0, ids)
    prompts = [_prompt(row.tolist(), runs, info.pictures) for row in rows]
    if next(runs, None):
        raise _mismatch("fewer")
    return prompts


def _prompt(tokens: list[int], runs: Iterator[Rows], info: PictureInfo | None) -> Prompt:
    spans: list[Span] = []
    sources: dict[Tile, Source] = {}
    end = lag = 0  # `lag` is that of the text's rotary positions behind its places
    for start, token in enumerate(tokens):
        if info is None or token != info.placeholder or start < end:
            continue
        if (run := next(runs, None)) is None:
            raise _mismatch("more")
        end, positions = start + run.count, None
        if tokens[start:end].count(token) != run.count:
            raise _mismatch("fewer")
        if run.positions is not None:
            positions = run.positions + start - lag
            lag = end - int(positions.max()) - 1
        if run.tile not in sources:
            sources[run.tile] = source_of(run.tile)
        spans.append(
            Span(start, end, sources[run.tile], positions, info.two_way, first_row=run.first)
        )
    return Prompt(tokens, spans, starts_reply=True)


def _mismatch(how: str) -> ProcessorOutputError:
    return ProcessorOutputError(
        f"input_ids has {how} placeholders than pixel_values has rows for; make both in one call "
        "of this model's processor, without truncation"
    )
