"""Qiln compiles a Hugging Face model once, and then runs it fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qiln.errors import QilnError
from qiln.version import VERSION

if TYPE_CHECKING:
    from qiln.adapters.reader import AdapterTensors
    from qiln.engine.generation import Generation
    from qiln.engine.results import Piece, Result, Stats, Timings
    from qiln.engine.sampling.settings import Sampling
    from qiln.llm import LLM
    from qiln.llm.classify import Classification
    from qiln.llm.tag import Entity
    from qiln.llm.transcribe.results import Transcript
    from qiln.pipeline import compile, export

__version__ = VERSION

__all__ = [
    "LLM",
    "AdapterTensors",
    "Classification",
    "Entity",
    "Generation",
    "Piece",
    "QilnError",
    "Result",
    "Sampling",
    "Stats",
    "Timings",
    "Transcript",
    "compile",
    "export",
]

# Imported on first use, so that `qiln --help` and `qiln cache` load no numpy.
_MODULES = {
    "LLM": "qiln.llm",
    "AdapterTensors": "qiln.adapters.reader",
    "Classification": "qiln.llm.classify",
    "Entity": "qiln.llm.tag",
    "Generation": "qiln.engine.generation",
    "Piece": "qiln.engine.results",
    "Result": "qiln.engine.results",
    "Sampling": "qiln.engine.sampling.settings",
    "Stats": "qiln.engine.results",
    "Timings": "qiln.engine.results",
    "Transcript": "qiln.llm.transcribe.results",
    "compile": "qiln.pipeline",
    "export": "qiln.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'qiln' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
