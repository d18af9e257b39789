"""`QEFFCommonLoader`: the class that suits a checkpoint's config."""

from typing import Any

from QEfficient._errors import NoClassError, NoConstructorError
from QEfficient._target import PathLike
from QEfficient.transformers.models._origin import take_hub
from QEfficient.transformers.models.modeling_auto import (
    QEFFAutoModelForCausalLM,
    QEFFAutoModelForImageTextToText,
    QEFFAutoModelForSpeechSeq2Seq,
)
from qiln.checkpoint.files import read_json
from qiln.checkpoint.hub import open_repository
from qiln.checkpoint.layout import CONFIG
from qiln.checkpoint.source import is_gguf
from qiln.models.families import FAMILIES
from qiln.models.wrappers import WRAPPERS


class QEFFCommonLoader:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NoConstructorError("call QEFFCommonLoader.from_pretrained(name) for a model")

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: PathLike, **kwargs: Any) -> Any:
        """The image or the speech class if the model is for those, and else the causal one."""
        name = kwargs.pop("local_model_dir", None) or pretrained_model_name_or_path
        if kwargs.pop("full_batch_size", None):
            kwargs["continuous_batching"] = True
        repository = open_repository(name, take_hub(dict(kwargs)))
        if kwargs.get("gguf_file") or is_gguf(repository) or CONFIG not in repository.files:
            return QEFFAutoModelForCausalLM.from_pretrained(name, **kwargs)
        repository.fetch([CONFIG])
        family = str(read_json(repository.folder / CONFIG).get("model_type"))
        if family in WRAPPERS and WRAPPERS[family].vision:
            return QEFFAutoModelForImageTextToText.from_pretrained(name, **kwargs)
        if family == "whisper":
            return QEFFAutoModelForSpeechSeq2Seq.from_pretrained(name, **kwargs)
        if family in WRAPPERS or family in FAMILIES:
            return QEFFAutoModelForCausalLM.from_pretrained(name, **kwargs)
        raise NoClassError(
            f"{name} is a {family!r}, which is no family of Qiln's that generates text; for an "
            "encoder, use QEFFAutoModel, QEFFAutoModelForSequenceClassification or "
            "QEFFAutoModelForCTC"
        )
