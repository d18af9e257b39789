"""The interface of Qualcomm's QEfficient library, over Qiln. This is not a Qualcomm product."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qiln.version import VERSION

if TYPE_CHECKING:
    from QEfficient._compile import compile
    from QEfficient.base.common import QEFFCommonLoader
    from QEfficient.exporter.export_hf_to_cloud_ai_100 import export, qualcomm_efficient_converter
    from QEfficient.generation.text_generation_inference import cloud_ai_100_exec_kv
    from QEfficient.peft.auto import QEffAutoPeftModelForCausalLM
    from QEfficient.transformers.models.modeling_auto import (
        QEFFAutoModel,
        QEFFAutoModelForCausalLM,
        QEFFAutoModelForCTC,
        QEFFAutoModelForImageTextToText,
        QEFFAutoModelForSequenceClassification,
        QEFFAutoModelForSpeechSeq2Seq,
    )
    from QEfficient.transformers.transform import transform

__version__ = VERSION

__all__ = [
    "QEFFAutoModel",
    "QEFFAutoModelForCTC",
    "QEFFAutoModelForCausalLM",
    "QEFFAutoModelForImageTextToText",
    "QEFFAutoModelForSequenceClassification",
    "QEFFAutoModelForSpeechSeq2Seq",
    "QEFFCommonLoader",
    "QEffAutoPeftModelForCausalLM",
    "cloud_ai_100_exec_kv",
    "compile",
    "export",
    "qualcomm_efficient_converter",
    "transform",
]

# Imported on first use, so that a command loads only what it needs.
_MODULES = {
    "QEFFAutoModel": "transformers.models.modeling_auto",
    "QEFFAutoModelForSequenceClassification": "transformers.models.modeling_auto",
    "QEFFAutoModelForCTC": "transformers.models.modeling_auto",
    "QEFFAutoModelForCausalLM": "transformers.models.modeling_auto",
    "QEFFAutoModelForImageTextToText": "transformers.models.modeling_auto",
    "QEFFAutoModelForSpeechSeq2Seq": "transformers.models.modeling_auto",
    "QEFFCommonLoader": "base.common",
    "QEffAutoPeftModelForCausalLM": "peft.auto",
    "cloud_ai_100_exec_kv": "generation.text_generation_inference",
    "compile": "_compile",
    "export": "exporter.export_hf_to_cloud_ai_100",
    "qualcomm_efficient_converter": "exporter.export_hf_to_cloud_ai_100",
    "transform": "transformers.transform",
}
_PACKAGES = ("base", "exporter", "generation", "peft", "transformers", "utils")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"QEfficient.{_MODULES[name]}"), name)
    if name in _PACKAGES:
        return import_module(f"QEfficient.{name}")
    raise AttributeError(f"module 'QEfficient' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
