"""A model's spec as JSON, for people to read. Manifests keep it, and nothing is built from it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from qiln.checkpoint.source import Checkpoint
from qiln.models import translate

_LONG_LISTS = ("frequencies", "long_frequencies", "slopes", "buckets")


def summarise(checkpoint: Checkpoint) -> dict[str, Any]:
    """Layers that are alike are given once, with their count."""
    translation = translate(checkpoint.config)
    spec, audio = translation.spec, translation.audio
    facts = asdict(spec, dict_factory=_short)
    facts["layers"] = [
        {"count": count, **asdict(layer, dict_factory=_short)}
        for layer, count in Counter(spec.layers or (audio.layers if audio else ())).items()
    ]
    return {"family": checkpoint.config["model_type"], **facts}


def _short(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in pairs if name not in _LONG_LISTS}
