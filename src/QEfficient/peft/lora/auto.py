"""`QEffAutoLoraModelForCausalLM`: each prompt of a batch names its adapter."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from QEfficient._errors import NotOfferedError, optional_library
from QEfficient._keywords import also_named
from QEfficient._logging import logger
from QEfficient._target import PathLike
from QEfficient.peft._base import CheckedAdapter, ModelWithAdapters
from qiln.adapters.reader import AdapterTensors
from qiln.errors import AdapterError

if TYPE_CHECKING:
    from QEfficient.generation._exec_info import CloudAI100ExecInfo

BASE = "base"


class QEffAutoLoraModelForCausalLM(ModelWithAdapters):
    def __init__(self, model: Any, continuous_batching: bool = False, **kwargs: Any) -> None:
        super().__init__(model, continuous_batching, **kwargs)
        self._known: dict[str, CheckedAdapter] = {}

    @property
    def adapter_weights(self) -> dict[str, Mapping[str, Any]]:
        return {name: adapter.source.tensors for name, adapter in self._known.items()}

    @property
    def adapter_configs(self) -> dict[str, Any]:
        """PEFT's `LoraConfig` of each adapter that has been fetched."""
        make = optional_library("peft").LoraConfig.from_peft_type
        configs = {name: adapter.source.config for name, adapter in self._known.items()}
        return {name: make(**{**config, "peft_type": "LORA"}) for name, config in configs.items()}

    @property
    def active_adapter_to_id(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self._adapters, 1)}

    @property
    def lora_rank(self) -> int:
        return max((self._known[name].rank for name in self._adapters), default=0)

    @property
    def target_modules_for_all_adapters(self) -> set[str]:
        return {module for name in self._adapters for module in self._known[name].modules}

    def download_adapter(
        self,
        adapter_model_id: PathLike | AdapterTensors,
        adapter_name: str,
        adapter_weight: Mapping[str, Any] | None = None,
        adapter_config: Any = None,
    ) -> None:
        """Fetches and checks an adapter, without making it part of the model."""
        if adapter_name == BASE:
            raise AdapterError(f"{BASE!r} stands for the model without adapters; use another name")
        if adapter_name in self._known:
            logger.warning("The adapter %r has been downloaded already; it is kept.", adapter_name)
            return
        checked = self._checked(adapter_model_id, adapter_name, adapter_weight, adapter_config)
        self._known[adapter_name] = checked

    def load_adapter(
        self,
        adapter_model_id: PathLike | AdapterTensors,
        adapter_name: str,
        adapter_weight: Mapping[str, Any] | None = None,
        adapter_config: Any = None,
    ) -> int:
        """Returns the adapter's id in `lora_ids`."""
        if adapter_name in self._adapters:
            logger.warning("The adapter %r is active already; it is kept.", adapter_name)
        else:
            self.download_adapter(adapter_model_id, adapter_name, adapter_weight, adapter_config)
            self._activate([*self._adapters, adapter_name])
        return self.active_adapter_to_id[adapter_name]

    def unload_adapter(self, adapter_name: str) -> bool:
        """Returns whether it was active. The adapters after it move down by one id."""
        if adapter_name not in self._adapters:
            return False
        del self._known[adapter_name]
        self._activate([name for name in self._adapters if name != adapter_name])
        return True

    def set_adapter(self, adapter_name: str) -> None:
        raise NotOfferedError(
            "this class has no one active adapter; give generate() a prompt_to_adapter_mapping"
        )

    def export(self, export_dir: PathLike | None = None, **unused: Any) -> Path:
        if not self._adapters:
            raise AdapterError("there is no adapter to export; call load_adapter() first")
        return super().export(export_dir, **unused)

    @also_named(prompt="prompts", device_ids="device_id")
    def generate(  # type: ignore[override]
        self,
        tokenizer: Any = None,
        prompts: str | Sequence[str] | None = None,
        prompt_to_adapter_mapping: Sequence[str] | None = None,
        device_id: Sequence[int] | None = None,
        runtime: str = "AI_100",
        generation_len: int | None = None,
        **options: Any,
    ) -> "CloudAI100ExecInfo":
        lora_ids = None
        if prompt_to_adapter_mapping:
            ids = self._compiled_ids(device_id)
            if unknown := [name for name in prompt_to_adapter_mapping if name not in ids]:
                raise AdapterError(f"unknown adapter {unknown[0]!r}; choose from {', '.join(ids)}")
            lora_ids = [ids[name] for name in prompt_to_adapter_mapping]
        return self._generate(
            tokenizer, prompts, device_id, runtime, generation_len, lora_ids, options
        )

    def _compiled_ids(self, device_id: Sequence[int] | None) -> dict[str, int]:
        """The package's own numbering, since `compile` may have been given another export."""
        baked = self._open_session(device_id).loaded.package.info.adapters
        return {BASE: 0, **{adapter.name: number for number, adapter in enumerate(baked, 1)}}

    def _activate(self, names: Sequence[str]) -> None:
        self._set_adapters({name: self._known[name].source for name in names})
        self.onnx_path = self.qpc_path = self._session = None
