"""`QEFFAutoModelForCausalLM`: export, compile and generate as methods of a model."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from QEfficient._active_adapter import write_active_adapter
from QEfficient._errors import NotOfferedError, UsageError, optional_library
from QEfficient._keywords import also_named, asks_for_target, sift_all
from QEfficient._sampler import SamplerSettings, take_sampler
from QEfficient._target import (
    TEXT_ALONE,
    CompileSettings,
    PathLike,
    choose_target,
    device_group_of,
    pass_over_remote_code,
)
from QEfficient.transformers.models._origin import Origin, onnx_path_for, take_origin
from QEfficient.transformers.models._wrapper import Generator
from QEfficient.utils._utils import get_num_layers_from_config
from qiln.errors import OptionError
from qiln.info import BakedAdapter
from qiln.progress import notice
from qiln.store.digests import bytes_digest

if TYPE_CHECKING:
    from QEfficient.generation._exec_info import CloudAI100ExecInfo

_TARGET = 'qaic_config={"speculative_model_type": "target"}'
_OLDER_KEYWORDS = {
    "prompt_len": ("prefill_seq_len", 32),
    "mxfp6": ("mxfp6_matmul", False),
    "mxint8": ("mxint8_kv_cache", False),
}


class QEFFAutoModelForCausalLM(Generator):
    def __init__(
        self,
        model: Any,
        continuous_batching: bool | PathLike = False,
        qaic_config: Mapping[str, Any] | None = None,
        *,
        full_batch_size: int | None = None,
        is_tlm: bool = False,
        pretrained_model_name_or_path: PathLike | None = None,
        **unused: Any,
    ) -> None:
        """An older version took the model's name second. A name tells where its tokenizer is."""
        pass_over_remote_code(unused)
        sift_all(type(self).__name__, unused, "model_card_name")
        if isinstance(continuous_batching, str | os.PathLike):
            pretrained_model_name_or_path, continuous_batching = continuous_batching, False
        if not isinstance(model, Origin):
            head = getattr(model, "get_output_embeddings", lambda: None)()
            if head is None:
                raise UsageError(
                    f"a {type(model).__name__} has no output head; "
                    "wrap a model from transformers' AutoModelForCausalLM"
                )
        self.continuous_batching = bool(continuous_batching or full_batch_size)
        self._full_batch_size, self.is_tlm = full_batch_size, is_tlm
        self._sampler: SamplerSettings | None = None
        self._configure(qaic_config)
        self.onnx_path: Path | None = None
        self._module_digest: str | None = None
        origin = model if isinstance(model, Origin) else Origin(model)
        super().__init__(origin, TEXT_ALONE, pretrained_model_name_or_path)
        self.num_layers = get_num_layers_from_config(self._config)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        continuous_batching: bool = False,
        qaic_config: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Further keywords are the hub's options, and settings that replace the config's."""
        names = ("full_batch_size", "is_tlm", "model_card_name")
        own = {name: kwargs.pop(name) for name in names if name in kwargs}
        origin = take_origin(pretrained_model_name_or_path, kwargs)
        return cls(origin, continuous_batching, qaic_config=qaic_config, **own)

    def _configure(self, qaic_config: Mapping[str, Any] | None) -> None:
        """What an earlier `qaic_config` asked for stays, unless this one names it."""
        settings = dict(qaic_config or {})
        is_named, sampler = "include_sampler" in settings, take_sampler(settings)
        self.is_tlm = asks_for_target(settings) or self.is_tlm
        self._sampler = sampler if is_named else self._sampler

    @cached_property
    def model(self) -> Any:
        """The graph as a `torch.nn.Module`, with the ONNX file's inputs."""
        optional_library("torch")
        from qiln.targets.torch.module import GraphModule

        with self._origin.reading():
            module = GraphModule(self._recipe().model.graph())
        module.config, self._module_digest = self.config, _weights_digest(module)
        return module

    def __repr__(self) -> str:
        return f"{type(self).__name__}\n{self.model!r}"

    def export(self, export_dir: PathLike | None = None, **unused: Any) -> Path:
        for stage in ("prefill_only", "decode_only"):  # one file serves both
            unused.pop(stage, None)
        sift_all("export", unused, "prefill_seq_len", "num_cores")
        out = onnx_path_for(export_dir, self.model_name, self.model_hash)
        self.onnx_path = self._write_onnx(out, self.continuous_batching)
        self._export_dir = export_dir
        return self.onnx_path

    def _write_onnx(
        self, out: PathLike | None, slots: bool, kv_cache: bool = True, tokenizer: Any = None
    ) -> Path:
        """Exports in any form to any place, and leaves `onnx_path` as it is."""
        module = vars(self).get("model")
        if module is not None and _weights_digest(module) != self._module_digest:
            raise NotOfferedError(
                "the weights of .model were changed, but they are a copy that is not exported; "
                "change the transformers model, and wrap that"
            )
        onnx = self._export_to(
            out, continuous_batching=slots, kv_cache=kv_cache, tokenizer=tokenizer
        )
        write_active_adapter(onnx.parent, self._active())
        return onnx

    def _active(self) -> BakedAdapter | None:
        """The adapter that answers where none is named."""
        return None

    def compile(
        self,
        onnx_path: PathLike | None = None,
        compile_dir: PathLike | None = None,
        *,
        prefill_seq_len: int = 32,
        ctx_len: int = 128,
        batch_size: int = 1,
        full_batch_size: int | None = None,
        num_devices: int = 1,
        num_cores: int = 16,
        mxfp6_matmul: bool = False,
        mxint8_kv_cache: bool = False,
        num_speculative_tokens: int | Sequence[int] | None = None,
        **compiler_options: Any,
    ) -> Path:
        """Exports, unless that is done already or `onnx_path` is given. Returns the package."""
        given = _with_older_keywords(
            compiler_options,
            prefill_seq_len=prefill_seq_len,
            mxfp6_matmul=mxfp6_matmul,
            mxint8_kv_cache=mxint8_kv_cache,
        )
        target = choose_target(compiler_options.pop("target", None))
        full_batch_size = self._full_batch_size if full_batch_size is None else full_batch_size
        if self.continuous_batching and full_batch_size is None:
            raise UsageError("continuous batching needs compile(full_batch_size=...)")
        if full_batch_size is not None and not self.continuous_batching and onnx_path is None:
            raise OptionError("full_batch_size needs a model made with continuous_batching=True")
        if full_batch_size is not None and batch_size != 1:
            notice(f"batch_size={batch_size} has no effect beside full_batch_size")
            batch_size = 1
        self._configure(compiler_options.pop("qaic_config", None))
        last_window = self._hands_over_last_window(compiler_options)
        settings = CompileSettings(
            num_cores,
            device_group_of(compiler_options.pop("device_group", None), num_devices),
            batch_size,
            full_batch_size,
            given["prefill_seq_len"],
            ctx_len,
            given["mxfp6_matmul"],
            "mxint8" if given["mxint8_kv_cache"] else "float16",
            self._draft_lengths(num_speculative_tokens),
            compiler_options,
            sampler=self._sampler,
            last_window=last_window,
        )
        onnx = self.export(self._export_dir) if onnx_path is None else Path(onnx_path)
        return self._compile(onnx.expanduser().absolute(), compile_dir, settings, target)

    def _hands_over_last_window(self, options: dict[str, Any]) -> bool:
        """Takes `prefill_only`. Scripts for GPT-OSS turn its unchunked windows into rings."""
        prefill_only = options.pop("prefill_only", None)
        if prefill_only is not None and not isinstance(prefill_only, bool):
            raise UsageError(f"prefill_only must be True, False or None, not {prefill_only!r}")
        if not prefill_only:
            return False
        whole = [options.pop(name, None) for name in ("enable_chunking", "retain_full_kv")]
        return self._config.get("model_type") == "gpt_oss" and not any(whole)

    def export_and_compile(
        self, num_cores: int = 16, device_group: Sequence[int] | None = None, **options: Any
    ) -> str:
        """An older name of `compile`, in which `mxfp6` is on unless it is switched off."""
        if "mxfp6_matmul" not in options:
            options.setdefault("mxfp6", True)
        if options.get("full_batch_size") is not None:
            self.continuous_batching = True
        return str(self.compile(num_cores=num_cores, device_group=device_group, **options))

    def transform(self, **tuning: Any) -> None:
        """The graph has its final form from the start, so there is nothing to do."""
        self._configure(tuning.pop("qaic_config", None))
        sift_all("transform", tuning, "ctx_len", "seq_len", "bs", "batch_size", "num_devices")

    @also_named(prompt="prompts", device_ids="device_id")
    def generate(
        self,
        tokenizer: Any = None,
        prompts: str | Sequence[str] | None = None,
        device_id: Sequence[int] | None = None,
        runtime: str = "AI_100",
        generation_len: int | None = None,
        **options: Any,
    ) -> "CloudAI100ExecInfo":
        return self._generate(tokenizer, prompts, device_id, runtime, generation_len, None, options)

    def _draft_lengths(self, asked: int | Sequence[int] | None) -> int | Sequence[int] | None:
        if not self.is_tlm:
            if asked is not None:
                notice(f"num_speculative_tokens has no effect on a model made without {_TARGET}")
            return None
        fixed = (self._config.get("speculative_config") or {}).get("num_speculative_tokens")
        if fixed is not None and asked not in (None, fixed):
            notice(f"num_speculative_tokens is {fixed}, as the config's speculative_config says")
        if fixed is None and asked is None:
            raise UsageError("a speculation target needs compile(num_speculative_tokens=...)")
        return asked if fixed is None else fixed

    def _compile(
        self, onnx: Path, compile_dir: PathLike | None, settings: CompileSettings, target: str
    ) -> Path:
        package, self.onnx_path = super()._compile(onnx, compile_dir, settings, target), onnx
        write_active_adapter(package, self._active())
        return package

    def _generate(
        self,
        tokenizer: Any,
        prompts: str | Sequence[str] | None,
        device_id: Sequence[int] | None,
        runtime: str,
        generation_len: int | None,
        lora_ids: Sequence[int] | None,
        options: dict[str, Any],
    ) -> "CloudAI100ExecInfo":
        from QEfficient.generation.text_generation_inference import cloud_ai_100_exec_kv

        if not options.pop("runtime_ai100", True):
            raise OptionError("runtime_ai100=False is not offered; call .model to run in PyTorch")
        if runtime not in ("AI_100", True):  # later versions have runtime_ai100 in its place
            raise OptionError(f"runtime must be 'AI_100', whatever the target, not {runtime!r}")
        if prompts is None and isinstance(tokenizer, str | list | tuple):
            tokenizer, prompts = None, tokenizer
        session = self._open_session(device_id)
        if options.pop("write_io", False):
            options.setdefault("write_io_dir", session.qpc_path.parent / "io_dir")
        return cloud_ai_100_exec_kv(
            self._own_tokenizer() if tokenizer is None else tokenizer,
            session.qpc_path,
            prompts,
            generation_len=generation_len,
            prompt_to_lora_id_mapping=lora_ids,
            is_tlm=bool(session.loaded.draft_lengths),
            session=session,
            **options,
        )

    def _set_adapters(self, adapters: Mapping[str, Any]) -> None:
        self._adapters = dict(adapters)
        vars(self).pop("model", None)


def _weights_digest(module: Any) -> str:
    """Of the values, wherever the module has been moved."""
    weights = module.parameters() if hasattr(module, "parameters") else ()
    return bytes_digest(each.detach().cpu().float().contiguous().numpy() for each in weights)


def _with_older_keywords(keywords: dict[str, Any], **given: Any) -> dict[str, Any]:
    for older, (newer, default) in _OLDER_KEYWORDS.items():
        if older in keywords:
            value = keywords.pop(older)
            if given[newer] not in (default, value):
                raise OptionError(f"{older} is the older name of {newer}; give only one of them")
            given[newer] = value
    return given
