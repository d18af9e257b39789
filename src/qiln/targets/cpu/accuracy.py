"""Words for a package's formats, and for the errors that compiling measured."""

from collections.abc import Mapping
from typing import Any

_PARTS = {"dense": "outside the experts", "tower": "in the tower", "encoder": "in the encoder"}
_MEASURES = {
    "kl": "KL",
    "frame_kl": "KL",
    "transcript_kl": "KL",
    "close_call_kl": "KL of a close call",
    "cosine_distance": "cosine distance",
}


def describe_formats(formats: Mapping[str, str]) -> str:
    """Such as "q6, with q8 in the tower"."""
    most = formats["weights"]
    others = [
        f"{formats[k]} {where}" for k, where in _PARTS.items() if formats.get(k, most) != most
    ]
    return f"{most}, with {' and '.join(others)}" if others else most


def describe_errors(accuracy: Mapping[str, Mapping[str, Any]]) -> str:
    """Such as "KL 0.0081 +- 0.0006 on text"."""
    return ", ".join(
        f"{_MEASURES[e['measure']]} {e['mean']:.4f} +- {e['standard_error']:.4f} on {sample}"
        for sample, e in accuracy.items()
    )
