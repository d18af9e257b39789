"""`QEffAutoPeftModelForCausalLM`: one adapter is active at a time."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from QEfficient._active_adapter import write_active_adapter
from QEfficient._errors import NotOfferedError, UsageError, optional_library
from QEfficient._keywords import also_named, sift_all
from QEfficient._target import PathLike
from QEfficient.generation._exec_info import Ids, ids_with_stop, padded
from QEfficient.generation._streaming import generate_with_streamer
from QEfficient.peft._base import ModelWithAdapters
from QEfficient.peft._in_memory import split_peft_model
from QEfficient.peft.lora.auto import QEffAutoLoraModelForCausalLM
from QEfficient.transformers.models._origin import take_hub
from qiln import LLM, Sampling
from qiln.adapters.reader import AdapterTensors, fetch_adapter
from qiln.errors import AdapterError, RequestError
from qiln.info import BakedAdapter
from qiln.progress import notice
from qiln.store.cache import cache_key

_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1}


class QEffAutoPeftModelForCausalLM(ModelWithAdapters):
    def __init__(self, model: Any, continuous_batching: bool = False, **kwargs: Any) -> None:
        """`model` is a `PeftModel`, which is left as it is, or a model without adapters."""
        model, adapters = (
            split_peft_model(model) if hasattr(model, "get_base_model") else (model, {})
        )
        super().__init__(model, continuous_batching, **kwargs)
        self.active_adapter: str | None = None
        self._digests: dict[str, str] = {}
        for name, adapter in adapters.items():
            self.load_adapter(adapter, name)

    @property
    def adapter_weights(self) -> dict[str, Mapping[str, Any]]:
        return {name: adapter.tensors for name, adapter in self._adapters.items()}

    @property
    def model_hash(self) -> str:
        """Not that of the mixed-batch class, since this one's files name an active adapter."""
        return cache_key([super().model_hash, "one active adapter"])

    @classmethod
    @also_named(pretrained_name_or_path="adapter_id", pretrained_model_name_or_path="adapter_id")
    def from_pretrained(  # type: ignore[override]
        cls,
        adapter_id: PathLike,
        adapter_name: str = "default",
        finite_adapters: bool = False,
        continuous_batching: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Loads an adapter, and the base model that its config names."""
        hub = take_hub(kwargs)
        adapter = fetch_adapter(adapter_id, hub=hub)
        base = adapter.config.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise AdapterError(f"{adapter_id} names no base model; set base_model_name_or_path")
        options = asdict(replace(hub, revision=adapter.config.get("revision")))
        kwargs.update(local_files_only=options.pop("offline"), **options)
        maker: Any = QEffAutoLoraModelForCausalLM if finite_adapters else super()
        model = maker.from_pretrained(base, continuous_batching, **kwargs)
        model.load_adapter(adapter, adapter_name)
        return model

    @cached_property
    def model(self) -> Any:
        """The module, which follows the active adapter unless it is given `lora_ids`."""
        torch, module = optional_library("torch"), super().model

        def supply_active_adapter(_module: Any, args: Any, kwargs: Any) -> None:
            if self.active_adapter and kwargs.get("lora_ids") is None:
                rows = len(args[0] if args else kwargs["input_ids"])
                lora_id = list(self._adapters).index(self.active_adapter) + 1
                kwargs["lora_ids"] = torch.full((rows, 1), lora_id)

        module.register_forward_pre_hook(supply_active_adapter, with_kwargs=True)
        return module

    def load_adapter(self, model_id: PathLike | AdapterTensors, adapter_name: str) -> None:
        """Adds or replaces an adapter. Only the first one becomes active by itself."""
        checked, is_first = self._checked(model_id, adapter_name), not self._adapters
        self._set_adapters({**self._adapters, adapter_name: checked.source})
        self._digests[adapter_name] = checked.digest
        self._activate(adapter_name if is_first else self.active_adapter)

    def set_adapter(self, adapter_name: str) -> None:
        if adapter_name not in self._adapters:
            loaded = ", ".join(self._adapters) or "none"
            raise AdapterError(f"unknown adapter {adapter_name!r}; the loaded ones are {loaded}")
        self._activate(adapter_name)

    def disable_adapter(self) -> AbstractContextManager[object]:
        """Selects the base model: until `set_adapter`, or as in PEFT for a `with` block."""
        restoring = ExitStack()
        restoring.callback(self._activate, self.active_adapter)
        self._activate(None)
        return restoring

    def _activate(self, name: str | None) -> None:
        self.active_adapter = name
        for folder in filter(None, (self.onnx_path and self.onnx_path.parent, self.qpc_path)):
            write_active_adapter(folder, self._active())

    def _active(self) -> BakedAdapter | None:
        name = self.active_adapter
        return None if name is None else BakedAdapter(name, self._digests[name])

    @also_named(inputs="input_ids", device_id="device_ids")
    def generate(  # type: ignore[override]
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        max_new_tokens: int | None = None,
        streamer: Any = None,
        *,
        device_ids: Sequence[int] | None = None,
        generation_config: Any = None,
        **settings: Any,
    ) -> Ids:
        """Greedy tokens, filled up with the pad id. The streamer is given the first row."""
        settings = {**(generation_config.to_diff_dict() if generation_config else {}), **settings}
        configured = settings.pop("max_new_tokens", None)
        max_new_tokens = configured if max_new_tokens is None else max_new_tokens
        stops, pad_id = settings.pop("eos_token_id", None), settings.pop("pad_token_id", None)
        _require_greedy(settings)
        if isinstance(input_ids, Mapping):
            input_ids, attention_mask = input_ids["input_ids"], input_ids.get("attention_mask")
        if input_ids is None or max_new_tokens is None:
            raise UsageError("generate needs input_ids and max_new_tokens")
        rows = np.atleast_2d(np.asarray(input_ids))
        mask = np.ones_like(rows) if attention_mask is None else np.atleast_2d(attention_mask)
        if mask.shape != rows.shape:
            raise RequestError(f"attention_mask is {mask.shape}, but input_ids is {rows.shape}")
        prompts = [row[kept != 0].tolist() for row, kept in zip(rows, mask, strict=True)]
        llm, adapter = self._engine(device_ids)
        sampling = Sampling(max_tokens=max_new_tokens)
        if stops is not None:  # as in transformers, they replace the model's own
            sampling = replace(sampling, stop_token_ids=np.ravel(stops).tolist(), ignore_eos=True)
        results = generate_with_streamer(llm, prompts, sampling, adapter, streamer)
        pad_id = self._open_session(device_ids).loaded.pad_id if pad_id is None else pad_id
        return padded(list(map(ids_with_stop, results)), max_new_tokens, pad_id)

    def _engine(self, device_ids: Sequence[int] | None) -> tuple[LLM, str | None]:
        """The engine, and the name under which it has the active adapter's present weights."""
        llm = self._open_session(device_ids).loaded.engine(None)
        if self.active_adapter is None:
            return llm, None
        digest = self._digests[self.active_adapter]
        for baked in llm.info.adapters:
            if baked.digest == digest:
                return llm, baked.name
        if not llm.limits.live_adapters:
            notice(f"compiling again, as {self.active_adapter!r} was loaded after compile()")
            self._compile(self.export(self._export_dir), *self._compiled_with)
            return self._open_session(device_ids).loaded.llm(None), self.active_adapter
        if digest not in llm.adapters:
            source = self._adapters[self.active_adapter]
            with self._origin.reading():
                llm.load_adapter(digest, source, drop_missing_layers=self._is_shortened)
        return llm, digest


def _require_greedy(settings: dict[str, Any]) -> None:
    for name, greedy in _GREEDY.items():
        if settings.pop(name, None) not in (None, greedy):
            raise NotOfferedError(f"{name} must be {greedy}, as decoding is greedy; use qiln.LLM")
    for name in ("transformers_version", "_from_model_config", "bos_token_id", "use_cache"):
        settings.pop(name, None)
    sift_all("generate", settings, "temperature", "top_k", "top_p", "max_length", "token_type_ids")
