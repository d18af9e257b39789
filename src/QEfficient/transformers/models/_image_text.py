"""`QEFFAutoModelForImageTextToText`: a decoder with its vision tower."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from QEfficient._errors import NotOfferedError, ProcessorOutputError, UsageError
from QEfficient._keywords import also_named, asks_for_target, sift, sift_all
from QEfficient._package import write_vision_folder
from QEfficient._pictures import read_prompts
from QEfficient._target import (
    TEXT_ALONE,
    CompileSettings,
    PathLike,
    choose_target,
    device_group_of,
    pass_over_remote_code,
)
from QEfficient.transformers.models._origin import Origin, onnx_path_for
from QEfficient.transformers.models._seeing_origin import seeing_origin, take_seeing_origin
from QEfficient.transformers.models._wrapper import Generator, ModelView
from qiln import Sampling
from qiln.errors import OptionError, UnsupportedError
from qiln.info import VISION
from qiln.inputs import whole_number
from qiln.options import DEFAULT_IMAGE_PIXELS, Options
from qiln.progress import notice
from qiln.prompt import Prompt
from qiln.targets.base import longest_picture

if TYPE_CHECKING:
    from QEfficient.generation._exec_info import CloudAI100ExecInfo

Sizes = int | Sequence[int] | None

_PREFILL_LEN, _CONTEXT_LEN = 128, 4096  # upstream's defaults differ from family to family
# These describe upstream's own graphs, or the fixed shapes of its towers.
_IDLE = ("mm_processor_kwargs", "multi_specs", "node_precision_info", "num_frames")


@dataclass
class Part:
    """The tower or the decoder, where each has its own program."""

    onnx_path: Path | None = None
    qpc_path: Path | None = None


class QEFFAutoModelForImageTextToText(Generator):
    def __init__(
        self,
        model: Any,
        kv_offload: bool | None = True,
        continuous_batching: bool = False,
        qaic_config: Mapping[str, Any] | None = None,
        *,
        pretrained_model_name_or_path: PathLike | None = None,
        **unused: Any,
    ) -> None:
        """`kv_offload` gives the tower and the decoder a path each, to be compiled apart."""
        pass_over_remote_code(unused)
        sift_all(type(self).__name__, unused)
        _refuse_speculation(qaic_config)
        if continuous_batching and kv_offload is False:
            raise OptionError("continuous_batching needs kv_offload=True")
        self.kv_offload = bool(kv_offload or continuous_batching)
        self.continuous_batching = bool(continuous_batching)
        origin = model if isinstance(model, Origin) else seeing_origin(model)
        super().__init__(origin, {}, pretrained_model_name_or_path)
        if self._info.pictures is None:
            reason = self._info.no_pictures or "it has no vision tower"
            raise UnsupportedError(
                f"{self._info.name} takes no pictures, as {reason}; give it text alone, with "
                "QEFFAutoModelForCausalLM or without an image"
            )
        self._pictures = self._info.pictures
        self.vision_model, self.lang_model = Part(), Part()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        kv_offload: bool | None = None,
        continuous_batching: bool = False,
        qaic_config: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> "QEFFAutoModelForImageTextToText":
        """Further keywords are the hub's options, and settings that replace the config's."""
        origin = take_seeing_origin(pretrained_model_name_or_path, kwargs)
        return cls(origin, kv_offload, continuous_batching, qaic_config)

    @cached_property
    def model(self) -> ModelView:
        return ModelView(self.config)

    @property
    def onnx_path(self) -> Path | list[Path | None] | None:
        both = [self.vision_model.onnx_path, self.lang_model.onnx_path]
        return both if self.kv_offload else self.lang_model.onnx_path

    def export(self, export_dir: PathLike | None = None, **unused: Any) -> Any:
        """The decoder's file, with the tower's beside it. With `kv_offload`, a list of both."""
        sift_all("export", unused, "prefill_seq_len", "num_cores", "skip_vision", "skip_lang")
        self._export_dir = export_dir
        onnx = self._write_onnx({})
        self.lang_model.onnx_path, self.vision_model.onnx_path = onnx, self._tower_beside(onnx)
        return self.onnx_path

    def _write_onnx(self, settings: Mapping[str, Any]) -> Path:
        with self._origin.reading():
            key = self._recipe(**settings).key
        return self._export_to(onnx_path_for(self._export_dir, self.model_name, key), settings)

    def _tower_beside(self, onnx: Path) -> Path:
        return onnx.with_name(self._info.file_name(self._info.graph(VISION), onnx.name))

    def compile(
        self,
        *args: Any,
        prefill_seq_len: int | None = None,
        ctx_len: int | None = None,
        batch_size: int = 1,
        full_batch_size: int | None = None,
        num_devices: int = 1,
        num_cores: int = 16,
        mxfp6_matmul: bool = False,
        mxint8_kv_cache: bool = False,
        height: Sizes = None,
        width: Sizes = None,
        skip_vision: bool = False,
        skip_lang: bool = False,
        **options: Any,
    ) -> Any:
        """The package's path; with `kv_offload`, a dict of the two programs' paths.

        In order or by name, it also takes `onnx_path, img_size, compile_dir`; with `kv_offload`,
        `img_size, vision_onnx_path, lang_onnx_path, compile_dir`.
        """
        given = self._leading_arguments(args, options)
        self._check_mode(full_batch_size, skip_vision, skip_lang, options)
        if full_batch_size is not None and batch_size != 1:
            notice(f"batch_size={batch_size} has no effect beside full_batch_size")
        target = choose_target(options.pop("target", None))
        settings = CompileSettings(
            num_cores,
            device_group_of(options.pop("device_group", None), num_devices),
            batch_size if full_batch_size is None else 1,
            full_batch_size,
            _PREFILL_LEN if prefill_seq_len is None else prefill_seq_len,
            min(_CONTEXT_LEN, self._info.trained_context) if ctx_len is None else ctx_len,
            mxfp6_matmul,
            "mxint8" if mxint8_kv_cache else "float16",
            card_options=sift(options, *_IDLE),
            max_image_pixels=self._pixels_for(given.get("img_size"), height, width),
        )
        if self.qpc_path is not None and (skip_lang or skip_vision):  # the other half stays
            before = self._compiled_with[1]
            decoder, tower = (before, settings) if skip_lang else (settings, before)
            settings = replace(decoder, max_image_pixels=tower.max_image_pixels)
        onnx = self._given_export(given)
        if onnx is None:
            text_alone = skip_vision and self.vision_model.qpc_path is None
            onnx = self._write_onnx(TEXT_ALONE if text_alone else {})
        self._compile(onnx, given.get("compile_dir"), settings, target)
        if not self.kv_offload:
            return self.qpc_path
        language = "lang_decode_qpc_path" if prefill_seq_len == 1 else "lang_qpc_path"
        paths = {} if skip_vision else {"vision_qpc_path": self.vision_model.qpc_path}
        return paths if skip_lang else paths | {language: self.qpc_path}

    def _pixels_for(self, img_size: Sizes, height: Sizes, width: Sizes) -> int | None:
        """The budget that the largest of these pictures needs, once its sides are rounded up."""
        token = math.isqrt(self._pictures.patch_pixels * self._info.graph(VISION).merge) or 1

        def rounded(name: str, sizes: Any) -> list[int]:
            sides = (whole_number(name, x, OptionError, 1, 2**13) for x in np.ravel(sizes).tolist())
            return [-(-side // token) * token for side in sides]

        if height is None and width is None:
            return None if img_size is None else max(rounded("img_size", img_size)) ** 2
        heights, widths = rounded("height", height), rounded("width", width)
        if not 0 < len(heights) == len(widths):
            raise OptionError("height and width must list the same number of pictures")
        return int(np.multiply(heights, widths).max())

    def _leading_arguments(self, args: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
        one = "onnx_path", "img_size", "compile_dir"
        two = "img_size", "vision_onnx_path", "lang_onnx_path", "compile_dir"
        given = _in_order("compile", two if self.kv_offload else one, args, options)
        return given | {name: options.pop(name) for name in (*one, *two) if name in options}

    def _check_mode(
        self, slots: int | None, skip_vision: bool, skip_lang: bool, options: dict[str, Any]
    ) -> None:
        _refuse_speculation(
            options.pop("qaic_config", None), options.pop("num_speculative_tokens", None)
        )
        if skip_vision and skip_lang:
            raise OptionError("skip_vision and skip_lang leave nothing to compile; give only one")
        if not self.kv_offload and (slots or skip_lang or options.get("kv_cache_batch_size")):
            raise OptionError("full_batch_size, kv_cache_batch_size and skip_lang need kv_offload")
        if self.continuous_batching and slots is None:
            raise UsageError("continuous batching needs compile(full_batch_size=...)")
        if slots is not None and not self.continuous_batching:
            raise OptionError("full_batch_size needs a model made with continuous_batching=True")

    def _given_export(self, given: Mapping[str, Any]) -> Path | None:
        decoder = given.get("onnx_path") or given.get("lang_onnx_path")
        onnx = Path(decoder).expanduser().absolute() if decoder else None
        if tower := given.get("vision_onnx_path"):
            tower = Path(tower).expanduser().absolute()
            onnx = onnx or tower.with_name(tower.name.replace(f".{VISION}.", "."))
            if tower != self._tower_beside(onnx):
                raise OptionError("vision_onnx_path and lang_onnx_path must be of one export()")
        return onnx

    def _compile(
        self, onnx: Path, compile_dir: PathLike | None, settings: CompileSettings, target: str
    ) -> Path:
        sees = self._tower_beside(onnx).exists()
        picture = longest_picture(self._info, Options(max_image_pixels=settings.max_image_pixels))
        if sees and target != "cpu" and settings.prompt_len < min(picture, settings.ctx_len):
            settings = replace(settings, prompt_len=min(picture, settings.ctx_len))
            notice(f"prefill_seq_len is {settings.prompt_len}, as a picture must run in one piece")
        package = super()._compile(onnx, compile_dir, settings, target)
        self.lang_model = Part(onnx, package)
        if sees:
            self.vision_model = Part(self._tower_beside(onnx), write_vision_folder(package))
        return package

    @also_named(device_id="device_ids", prompt="prompts")
    def generate(self, inputs: Any = None, *args: Any, **options: Any) -> "CloudAI100ExecInfo":
        """Answers a processor's output, or else `prompts` that have one of `images` each.

        In order or by name, it takes `streamer, device_ids, runtime_ai100, generation_len`; with
        `kv_offload`, after `tokenizer, processor, images, prompts`.
        """
        names = ["tokenizer", "processor", "images", "prompts"] if self.kv_offload else []
        names += ["streamer", "device_ids", "runtime_ai100", "generation_len"]
        return self._generate(inputs, **_in_order("generate", names, args, options), **options)

    def _generate(
        self,
        inputs: Any,
        tokenizer: Any = None,
        processor: Any = None,
        images: Any = None,
        prompts: Any = None,
        streamer: Any = None,
        device_ids: Sequence[int] | None = None,
        runtime_ai100: bool = True,
        generation_len: int | None = None,
        image_height: int | None = None,
        image_width: int | None = None,
        **unused: Any,
    ) -> "CloudAI100ExecInfo":
        from QEfficient._pictures.questions import conversations, processed
        from QEfficient.generation._exec_info import measured_info
        from QEfficient.generation._streaming import generate_with_streamer
        from QEfficient.generation.text_generation_inference import checked_length

        sift_all("generate", unused, *_IDLE)
        if not runtime_ai100:
            raise NotOfferedError("runtime_ai100=False is not offered; compile for target='torch'")
        info, limit = (
            self._open_session(device_ids).loaded.package.info,
            checked_length(generation_len),
        )
        if (inputs is None) == (prompts is None) or (inputs is not None and images is not None):
            raise ProcessorOutputError("generate takes inputs, or else prompts and images")
        start, asked = perf_counter(), list[Any]()
        outputs = [] if inputs is None else [inputs]
        if inputs is None:
            asked = conversations(prompts, images, image_width, image_height)
        if inputs is None and processor is not None:
            asked, outputs = [], [processed(processor, each) for each in asked]
        for each in outputs:
            asked += read_prompts(each, info, self._pictures.placeholder)
        self._make_room_for([each for each in asked if isinstance(each, Prompt)])

        loaded = self._open_session(device_ids).loaded
        if tokenizer is None:
            tokenizer = self._own_tokenizer() if processor is None else processor.tokenizer
        llm = loaded.engine(tokenizer)
        sampling = Sampling(max_tokens=limit, stop_token_ids=loaded.stop_ids)
        results = generate_with_streamer(llm, asked, sampling, None, streamer)
        width = loaded.ctx_len
        if inputs is not None:
            width = 1 + (limit or loaded.ctx_len - min(len(each.tokens) for each in asked))
        batch_size, seconds = self._compiled_with[1].batch_size, perf_counter() - start
        return measured_info(batch_size, results, width, loaded.pad_id, seconds)

    def _make_room_for(self, prompts: Sequence[Prompt]) -> None:
        """The processor has chosen each picture's size, which may be over the compiled one."""
        compile_dir, settings, target = self._compiled_with
        sources = (span.source for prompt in prompts for span in prompt.spans)
        patches = max((source.length for source in sources if source), default=0)
        pixels, onnx = patches * self._pictures.patch_pixels, self.lang_model.onnx_path
        if onnx and pixels > (settings.max_image_pixels or DEFAULT_IMAGE_PIXELS):
            notice(f"compiling again, for a picture of {pixels:,} pixels")
            self._compile(onnx, compile_dir, replace(settings, max_image_pixels=pixels), target)


def _in_order(
    call: str, names: Sequence[str], args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Upstream has a class for one package and another for two, with different signatures."""
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or given.keys() & keywords.keys():
        raise UsageError(f"{call} takes {', '.join(names)} in this order, and each only once")
    return given


def _refuse_speculation(qaic_config: Mapping[str, Any] | None, drafts: Any = None) -> None:
    if asks_for_target(qaic_config) or drafts is not None:
        raise OptionError(
            "the image class is no target of speculation; leave num_speculative_tokens and "
            "speculative_model_type out"
        )
