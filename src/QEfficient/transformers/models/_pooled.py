"""`QEFFAutoModel` and `QEFFAutoModelForSequenceClassification`: a whole text in, one result out."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from QEfficient._errors import NotOfferedError, UsageError, optional_library
from QEfficient._keywords import sift_all
from QEfficient._target import (
    CompileSettings,
    PathLike,
    choose_target,
    device_group_of,
    fit_to_machine,
    pass_over_remote_code,
    qeff_home,
)
from QEfficient.transformers.models._origin import Origin, onnx_path_for, take_origin
from QEfficient.transformers.models._wrapper import Wrapper
from qiln import pipeline
from qiln.errors import OptionError, RequestError
from qiln.inputs import whole_number
from qiln.progress import notice
from qiln.prompt import Prompt, Span
from qiln.runner import Chunk, Floats
from qiln.store.cache import cache_key

if TYPE_CHECKING:
    from qiln.llm import LLM

_POOLINGS = {"mean": "mean", "avg": "mean", "max": "max", "cls": "cls"}


class WholeInputModel(Wrapper):
    _auto_class: ClassVar[str]

    def __init__(self, model: Any, settings: dict[str, Any] | None, unused: dict[str, Any]) -> None:
        """`settings` take the place of those in a sentence-transformers folder. None: no texts."""
        pass_over_remote_code(unused)
        sift_all(type(self).__name__, unused, "pretrained_model_name_or_path")
        origin = model if isinstance(model, Origin) else Origin(model)

        def overrides(typed: bool) -> dict[str, Any]:
            own = None if settings is None else settings | {"token_type_ids": typed}
            return {"sentence_transformers": own} if own else {}

        super().__init__(origin, overrides(True))
        # Scripts feed the ONNX file just ids and a mask. The package is given token types too.
        self._in_onnx = overrides(False)
        self.onnx_path: Path | None = None
        self.qpc_path: Path | None = None
        self._exported: Path | None = None
        self._lengths: list[int] = []
        self._target = ""
        self._llm: tuple[object, LLM] | None = None

    @cached_property
    def model(self) -> Any:
        """The transformers model. One that was named is loaded only when this is first read."""
        origin = self._origin
        if not isinstance(origin.model, str):
            return origin.model
        with origin.reading():
            recipe = self._recipe()
            if recipe.is_gguf:
                raise NotOfferedError("a GGUF file has no transformers model; compile it instead")
            folder = recipe.folder
        auto_class = getattr(optional_library("transformers"), self._auto_class)
        return auto_class.from_pretrained(folder, use_safetensors=True, **origin.overrides)

    def export(self, export_dir: PathLike | None = None, **unused: Any) -> Path:
        sift_all("export", unused)
        with self._origin.reading():
            out = onnx_path_for(export_dir, self.model_name, self._recipe(**self._in_onnx).key)
        self.onnx_path = self._exported = self._export_to(out, self._in_onnx)
        return self.onnx_path

    def compile(
        self,
        onnx_path: PathLike | None = None,
        compile_dir: PathLike | None = None,
        *,
        seq_len: int | Sequence[int] = 32,
        batch_size: int = 1,
        num_devices: int = 1,
        num_cores: int = 16,
        mxfp6_matmul: bool = False,
        **compiler_options: Any,
    ) -> Path:
        """Several lengths share one package, which is compiled for the longest."""
        listed = seq_len if isinstance(seq_len, Sequence) and seq_len else [seq_len]
        lengths = [whole_number("seq_len", each, OptionError, 1) for each in listed]
        target, longest = choose_target(compiler_options.pop("target", None)), max(lengths)
        settings = CompileSettings(
            num_cores,
            device_group_of(None, num_devices),
            batch_size,
            full_batch_size=None,
            prompt_len=longest,
            ctx_len=longest,
            mxfp6=mxfp6_matmul,
            kv="float16",
            card_options=compiler_options,
        )
        options = settings.options(target)
        if target == "cpu":  # nothing is kept between texts, so there is no cause to round KV
            options = replace(options, kv="float32", prefill_chunk=batch_size * longest)
        onnx = Path(onnx_path or self.onnx_path or self.export()).expanduser()
        key = cache_key([pipeline.content_key(onnx, self._origin.hub), options.chosen()])
        out = Path(compile_dir or onnx.parent).expanduser() / f"qpc-{key}" / "qpc"
        origin = self._origin
        with origin.reading():
            if self._info.pooling.token_types and onnx == self._exported:
                package, _ = pipeline.prepare(
                    origin.model, options, hub=origin.hub, config_overrides=self._overrides, out=out
                )
            else:
                package, _ = pipeline.prepare(onnx, options, out=out)
        made, own = ((x.pooling.kind, x.speech, x.generates) for x in (package.info, self._info))
        if made != own or package.info.generates:
            raise UsageError(f"{onnx} was not exported with this class and pooling; export again")
        self._write_qconfig(package.folder, onnx, settings, target)
        self.qpc_path, self._lengths, self._target = package.folder, lengths, target
        return package.folder

    def _open(self, device_ids: Sequence[int] | None) -> "LLM":
        from qiln.llm import LLM

        if self.qpc_path is None:
            raise UsageError("generate needs a compiled model; call compile() first")
        key = self.qpc_path, device_ids and tuple(device_ids)
        if self._llm is None or self._llm[0] != key:
            if self._llm is not None:
                self._llm[1].close()
            devices = device_ids
            if self._target != "qaic":
                devices = fit_to_machine(self._target, None, device_ids)["devices"]
            self._llm = None  # should opening fail, the closed one must not be used
            with qeff_home():
                self._llm = key, LLM(self.qpc_path, devices=devices)
        return self._llm[1]

    def _rows(self, inputs: Any, llm: "LLM") -> tuple[list[Prompt], Any]:
        """Each row's real tokens, and the mask at the first compiled length that fits."""
        if not isinstance(inputs, Mapping) or np.ndim(inputs.get("input_ids", 0)) != 2:
            raise UsageError("inputs must be a tokenizer's result, with input_ids [batch, tokens]")
        ids = np.asarray(inputs["input_ids"])
        mask = np.asarray(inputs.get("attention_mask", np.ones_like(ids))) != 0
        types = np.asarray(inputs.get("token_type_ids", np.zeros_like(ids)))
        if not mask.shape == types.shape == ids.shape:
            raise UsageError("attention_mask and token_type_ids must have the shape of input_ids")
        if types.any() and not self._info.pooling.token_types:
            notice(f"token_type_ids have no effect, as {self._info.name} has no token types")
            types = np.zeros_like(ids)
        if types.any() and not llm.info.pooling.token_types:
            raise UsageError(
                "the ONNX file that compile was given takes no token_type_ids; for pairs of "
                "texts, call compile() without onnx_path"
            )
        length = next((each for each in self._lengths if each >= ids.shape[1]), None)
        if length is None:
            raise RequestError(
                f"the inputs have {ids.shape[1]} tokens, and the longest compiled seq_len is "
                f"{max(self._lengths)}; shorten them, or compile with a longer one"
            )
        rows = [
            _typed(*(each[real] for each in row))
            for *row, real in zip(ids, types, mask, strict=True)
        ]
        return rows, np.pad(mask, ((0, 0), (0, length - ids.shape[1])))


class QEFFAutoModel(WholeInputModel):
    _auto_class = "AutoModel"

    def __init__(
        self, model: Any, pooling: str | Callable[..., Any] | None = None, **unused: Any
    ) -> None:
        """A callable `pooling` is not part of the export: `generate` applies it afterwards."""
        if callable(pooling):
            known = {"last_hidden_states", "attention_mask"} <= {
                *inspect.signature(pooling).parameters
            }
        else:
            known = pooling is None or (isinstance(pooling, str) and pooling in _POOLINGS)
        if not known:
            raise OptionError(
                f"pooling must be one of {', '.join(_POOLINGS)}, or a function of "
                "last_hidden_states and attention_mask"
            )
        self._pooling = pooling
        kind = _POOLINGS[pooling] if isinstance(pooling, str) else "none"
        super().__init__(model, {"pooling": kind}, unused)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        pooling: str | Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> "QEFFAutoModel":
        return cls(take_origin(pretrained_model_name_or_path, kwargs), pooling)

    def generate(
        self,
        inputs: Any,
        device_ids: Sequence[int] | None = None,
        runtime_ai100: bool = True,
        write_io: bool = False,
        dtype: Any = np.float32,
    ) -> Any:
        """`{"output": array}`. Without pooling it has a row for each position; padding's are 0."""
        if write_io:
            raise NotOfferedError("write_io is for models that generate text; leave it out")
        if not runtime_ai100:
            return self._in_torch(inputs)
        llm = self._open(device_ids)
        rows, mask = self._rows(inputs, llm)
        if isinstance(self._pooling, str):
            return {"output": llm.embed(rows).astype(dtype)}
        states = np.zeros((*mask.shape, llm.info.main.width), np.float32)
        for state, real, row in zip(states, mask, rows, strict=True):
            state[real] = _every_row(llm, row)
        if self._pooling is not None:
            torch = optional_library("torch")
            states = self._pool(torch.from_numpy(states), torch.from_numpy(mask).long()).numpy()
        return {"output": states.astype(dtype)}

    def _in_torch(self, inputs: Any) -> Any:
        result = self.model(**inputs)
        return result if self._pooling is None else self._pool(result[0], inputs["attention_mask"])

    def _pool(self, states: Any, mask: Any) -> Any:
        if callable(self._pooling):
            return self._pooling(last_hidden_states=states, attention_mask=mask).detach()
        if self._pooling == "cls":
            return states[:, 0]
        padding = mask[..., None] == 0
        if self._pooling == "max":
            return states.masked_fill(padding, -np.inf).amax(1)
        return states.masked_fill(padding, 0).sum(1) / mask.sum(1, keepdim=True)


class QEFFAutoModelForSequenceClassification(WholeInputModel):
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, model: Any, **unused: Any) -> None:
        super().__init__(model, {}, unused)
        if not self._info.pooling.labels:
            raise UsageError(
                f"{self._info.name} has no classifier; use a ...ForSequenceClassification model"
            )

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: PathLike, **kwargs: Any
    ) -> "QEFFAutoModelForSequenceClassification":
        return cls(take_origin(pretrained_model_name_or_path, kwargs))

    def generate(self, inputs: Any, device_ids: Sequence[int] | None = None) -> dict[str, Any]:
        """`{"logits": tensor}`, with a score for each row and label."""
        llm = self._open(device_ids)
        logits = np.stack([each.logits for each in llm.classify(self._rows(inputs, llm)[0])])
        return {"logits": optional_library("torch").from_numpy(logits)}


def _typed(ids: Any, types: Any) -> Prompt:
    spans, end = [], 0
    for token_type, run in groupby(types.tolist()):
        start, end = end, end + len(list(run))
        if token_type:
            spans.append(Span(start, end, token_type=token_type))
    return Prompt(ids.tolist(), spans)


def _every_row(llm: "LLM", row: Prompt) -> Floats:
    """The engine gives one row for a text. It has no work here, so the runner is free."""
    count = len(row.tokens)
    pages = list(range(-(-count // llm.limits.page_size)))
    chunk = Chunk(row.tokens, 0, pages, wanted=count, inputs=row.inputs(0, count, {}))
    return llm.runner.step([chunk]).outputs["hidden"]
