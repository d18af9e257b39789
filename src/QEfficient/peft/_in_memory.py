"""Takes a `PeftModel` apart into its base model and its adapters, and leaves it as it was."""

from copy import copy
from typing import Any

from QEfficient._errors import optional_library
from qiln.adapters.reader import AdapterTensors
from qiln.errors import AdapterError

_WRAPPED = ("base_layer", "original_module")  # where PEFT keeps the layer that it replaced


def split_peft_model(model: Any) -> tuple[Any, dict[str, AdapterTensors]]:
    """The active adapter comes first."""
    peft = optional_library("peft")
    if len(model.active_adapters) != 1:
        raise AdapterError("one adapter can be active at a time; call set_adapter with one name")
    if any(getattr(module, "merged", False) is True for module in model.modules()):
        raise AdapterError("this PeftModel's adapter is merged; call unmerge_adapter() first")
    adapters = {
        name: AdapterTensors(
            model.peft_config[name],
            peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False),
        )
        for name in dict.fromkeys([*model.active_adapters, *model.peft_config])
    }
    return _unwrapped(model.get_base_model()), adapters


def _unwrapped(module: Any) -> Any:
    """A copy of the tree without PEFT's layers. It shares the weights."""
    while inner := [m for name, m in module.named_children() if name in _WRAPPED]:
        module = inner[0]
    twin = copy(module)
    vars(twin).pop("peft_config", None)
    twin._modules = {name: x if x is None else _unwrapped(x) for name, x in module._modules.items()}
    return twin
