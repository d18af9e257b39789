"""`QEFFAutoModelForCTC`: wav2vec2, from waveforms to texts."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from QEfficient._errors import NotOfferedError, UsageError, optional_library
from QEfficient._target import PathLike
from QEfficient.transformers.models._origin import take_origin
from QEfficient.transformers.models._pooled import WholeInputModel
from qiln.errors import OptionError
from qiln.inputs import whole_number
from qiln.llm.transcribe.recogniser import speech_settings
from qiln.media.audio import wav2vec2
from qiln.media.audio.reading import RATE
from qiln.progress import warn
from qiln.runner import Chunk, Floats

if TYPE_CHECKING:
    from qiln.llm import LLM

_SEQ_LEN = 30 * RATE


class QEFFAutoModelForCTC(WholeInputModel):
    _auto_class = "AutoModelForCTC"

    def __init__(self, model: Any, **unused: Any) -> None:
        super().__init__(model, None, unused)
        if self._info.speech is None or self._info.speech.family != "wav2vec2":
            raise UsageError(
                f"{self._info.name} is no wav2vec2 model; qiln.LLM's transcribe runs other kinds"
            )
        self._settings = speech_settings(self._info, wav2vec2.Settings)
        self._samples = [_SEQ_LEN]

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: PathLike, **kwargs: Any
    ) -> "QEFFAutoModelForCTC":
        return cls(take_origin(pretrained_model_name_or_path, kwargs))

    def compile(
        self,
        onnx_path: PathLike | None = None,
        compile_dir: PathLike | None = None,
        *,
        seq_len: int | Sequence[int] = _SEQ_LEN,
        **options: Any,
    ) -> Path:
        """`seq_len` is in samples. The other keywords are those of `QEFFAutoModel.compile`."""
        listed = seq_len if isinstance(seq_len, Sequence) and seq_len else [seq_len]
        samples = [whole_number("seq_len", x, OptionError, self._settings.reach) for x in listed]
        rows = self._settings.rows_for(max(samples))
        package = super().compile(onnx_path, compile_dir, seq_len=rows, **options)
        self._samples = sorted(samples)
        return package

    def generate(
        self,
        processor: Any,
        inputs: Any,
        device_ids: Sequence[int] | None = None,
        runtime_ai100: bool = True,
        write_io: bool = False,
    ) -> list[str]:
        """A text for each waveform, which is padded to the first `seq_len` that holds them all."""
        if write_io:
            raise NotOfferedError("write_io is for models that generate text; leave it out")
        llm, values = runtime_ai100 and self._open(device_ids), self._padded(processor, inputs)
        if not llm:
            torch = optional_library("torch")
            with torch.no_grad():
                scores = list(self.model(torch.from_numpy(values)).logits.numpy())
        else:
            size = llm.limits.max_chunks
            batches = (values[first : first + size] for first in range(0, len(values), size))
            scores = [each for batch in batches for each in self._scores(llm, batch)]
        return list(processor.batch_decode([each.argmax(1).tolist() for each in scores]))

    def _scores(self, llm: "LLM", batch: Any) -> list[Floats]:
        """The engine has no work here, so the runner is free."""
        count = self._settings.rows_for(batch.shape[1])
        given = (wav2vec2.as_rows(each, self._settings) for each in batch)
        wanted = count - self._settings.skip
        chunks = [Chunk([0] * count, 0, [], wanted=wanted, inputs=each) for each in given]
        return np.split(llm.runner.step(chunks).outputs["hidden"], len(batch))

    def _padded(self, processor: Any, inputs: Any) -> Any:
        waves = [inputs] if len(inputs) and np.ndim(inputs[0]) == 0 else list(inputs)
        if not waves or any(np.ndim(each) != 1 for each in waves):
            raise UsageError("inputs must be a waveform with one channel, or a list of them")
        longest = max(map(len, waves))
        length = next((each for each in self._samples if each >= longest), self._samples[-1])
        if longest > length:
            warn(
                f"only the first {length} of {longest} samples are heard; compile with a longer "
                "seq_len, or use qiln.LLM's transcribe, which takes any length"
            )
        return processor(
            [np.asarray(each, np.float32) for each in waves],
            sampling_rate=RATE,
            return_tensors="np",
            max_length=length,
            truncation=True,
            padding="max_length",
        )["input_values"]
