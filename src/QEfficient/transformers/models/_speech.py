"""`QEFFAutoModelForSpeechSeq2Seq`: Whisper, from a processor's features to token ids."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from QEfficient._errors import NotOfferedError, ProcessorOutputError, UsageError
from QEfficient._keywords import also_named, sift_all
from QEfficient._target import (
    CompileSettings,
    PathLike,
    choose_target,
    device_group_of,
    pass_over_remote_code,
)
from QEfficient.transformers.models._origin import Origin, onnx_path_for, take_origin
from QEfficient.transformers.models._wrapper import Generator, ModelView
from qiln import Sampling
from qiln.errors import OptionError
from qiln.info import ENCODER
from qiln.progress import warn
from qiln.prompt import Prompt, Source

if TYPE_CHECKING:
    from QEfficient.generation._exec_info import CloudAI100ExecInfo

_CONTEXT_LEN = 150
_NO_RULES = {"suppress_tokens": None, "begin_suppress_tokens": None}  # upstream applies none
_ONLY_WARNED = "full_batch_size", "kv_cache_batch_size", "mxint8_kv_cache", "num_speculative_tokens"


class QEFFAutoModelForSpeechSeq2Seq(Generator):
    has_encoder = True

    def __init__(
        self, model: Any, *, pretrained_model_name_or_path: PathLike | None = None, **unused: Any
    ) -> None:
        pass_over_remote_code(unused)
        sift_all(type(self).__name__, unused)
        origin = model if isinstance(model, Origin) else Origin(model)
        super().__init__(origin, _NO_RULES, pretrained_model_name_or_path)
        if self._info.speech is None or self._info.source is None:
            raise UsageError(
                f"{self._info.name} is no encoder-decoder for speech; give a model from "
                "transformers' AutoModelForSpeechSeq2Seq, such as Whisper"
            )
        self._speech = self._info.speech.settings
        self.num_layers = len(self._info.main.kv)
        self.onnx_path: Path | None = None

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: PathLike, **kwargs: Any
    ) -> "QEFFAutoModelForSpeechSeq2Seq":
        """Further keywords are the hub's options, and settings that replace the config's."""
        return cls(take_origin(pretrained_model_name_or_path, kwargs))

    @cached_property
    def model(self) -> ModelView:
        return ModelView(self.config)

    def export(self, export_dir: PathLike | None = None, **unused: Any) -> Path:
        """The decoder's file. The encoder's lies beside it."""
        sift_all("export", unused)
        self.onnx_path = self._export_to(
            onnx_path_for(export_dir, self.model_name, self.model_hash)
        )
        return self.onnx_path

    def compile(
        self,
        onnx_path: PathLike | None = None,
        compile_dir: PathLike | None = None,
        *,
        prefill_seq_len: int | None = 1,
        encoder_ctx_len: int | None = None,
        ctx_len: int | None = None,
        batch_size: int = 1,
        num_devices: int = 1,
        num_cores: int = 16,
        mxfp6_matmul: bool = False,
        **options: Any,
    ) -> Path:
        """`ctx_len` is 150 unless it is given."""
        if idle := [name for name in _ONLY_WARNED if options.pop(name, None)]:
            warn(f"no effect on a speech model: {', '.join(idle)}")
        if encoder_ctx_len not in (None, length := self._info.graph(ENCODER).length):
            raise OptionError(f"encoder_ctx_len is {length} for this model; leave it out")
        target = choose_target(options.pop("target", None))
        settings = CompileSettings(
            num_cores,
            device_group_of(options.pop("device_group", None), num_devices),
            batch_size,
            None,
            prefill_seq_len or 1,
            min(_CONTEXT_LEN, self._info.trained_context) if ctx_len is None else ctx_len,
            mxfp6_matmul,
            "float16",
            card_options=options,
        )
        onnx = Path(onnx_path or self.onnx_path or self.export()).expanduser().absolute()
        return self._compile(onnx, compile_dir, settings, target)

    @also_named(device_id="device_ids")
    def generate(
        self,
        inputs: Any,
        generation_len: int,
        streamer: Any = None,
        device_ids: Sequence[int] | None = None,
        write_io: bool = False,
    ) -> "CloudAI100ExecInfo":
        """Each row of ids is the start token, then the likeliest tokens, then EOS to its end."""
        from QEfficient.generation._exec_info import measured_info
        from QEfficient.generation._streaming import generate_with_streamer
        from QEfficient.generation.text_generation_inference import checked_length

        if write_io:
            raise NotOfferedError("write_io is not offered for speech models; leave it out")
        loaded, limit = self._open_session(device_ids).loaded, checked_length(generation_len)
        began, start = perf_counter(), self._speech["start"]
        prompts = [Prompt([start], source=_source(each)) for each in self._features(inputs)]
        llm, width = loaded.engine(None), limit or loaded.ctx_len - 1
        results = generate_with_streamer(llm, prompts, Sampling(max_tokens=limit), None, streamer)
        eos = next(iter(llm.info.stop_ids), loaded.pad_id)
        rows = self._compiled_with[1].batch_size
        info = measured_info(rows, results, width, eos, perf_counter() - began)
        info.generated_ids = np.insert(info.generated_ids, 0, start, axis=1)
        return info

    def _features(self, inputs: Any) -> Any:
        if not isinstance(inputs, Mapping) or "input_features" not in inputs:
            raise ProcessorOutputError("inputs must be a processor's output, with input_features")
        features = np.asarray(inputs["input_features"])
        shape = self._speech["mels"], self._speech["frames"]
        if features.shape[1:] != shape or features.dtype.kind != "f" or not len(features):
            raise ProcessorOutputError(
                f"input_features must be floats of shape [batch, {shape[0]}, {shape[1]}], not "
                f"{features.dtype} of {list(features.shape)}; use this model's processor"
            )
        return features


def _source(features: Any) -> Source:
    rows = np.ascontiguousarray(features.T, np.float32).reshape(-1, 2 * len(features))
    return Source(ENCODER, len(rows), sha256(rows.data).hexdigest(), lambda: {"rows": rows})
