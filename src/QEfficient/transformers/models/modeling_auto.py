"""The model classes, under upstream's name for their module."""

from QEfficient.transformers.models._causal import QEFFAutoModelForCausalLM
from QEfficient.transformers.models._ctc import QEFFAutoModelForCTC
from QEfficient.transformers.models._image_text import QEFFAutoModelForImageTextToText
from QEfficient.transformers.models._pooled import (
    QEFFAutoModel,
    QEFFAutoModelForSequenceClassification,
)
from QEfficient.transformers.models._speech import QEFFAutoModelForSpeechSeq2Seq

__all__ = [
    "QEFFAutoModel",
    "QEFFAutoModelForCTC",
    "QEFFAutoModelForCausalLM",
    "QEFFAutoModelForImageTextToText",
    "QEFFAutoModelForSequenceClassification",
    "QEFFAutoModelForSpeechSeq2Seq",
]
