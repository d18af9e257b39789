"""Views a transformers model in memory as a checkpoint, without copying its weights."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from qiln.checkpoint.generation import generation_settings
from qiln.checkpoint.source import Checkpoint
from qiln.checkpoint.tidying import tidied
from qiln.checkpoint.weights import HASH_CONSTANT, float_type, numpy_type
from qiln.errors import CheckpointError, UnsupportedError
from qiln.tensor import FloatType, Tensor, as_digits


def from_transformers(model: Any) -> Checkpoint:
    model = getattr(model, "_orig_mod", model)  # the result of torch.compile
    kind = type(model).__name__
    if not hasattr(model, "state_dict") or not hasattr(getattr(model, "config", 0), "to_dict"):
        raise CheckpointError(
            f"a model is a hub id, a path or a transformers model, not an object of type {kind}"
        )
    if hasattr(model, "peft_config"):
        raise UnsupportedError(
            f"this {kind} holds PEFT adapters; pass the base model with adapters=, "
            "or the result of merge_and_unload()"
        )
    config = json.loads(model.config.to_json_string(use_diff=False))
    origin = str(getattr(model, "name_or_path", "") or kind)
    name = Path(origin).resolve().name if Path(origin).is_dir() else origin
    for incidental in ("_name_or_path", "transformers_version"):
        config.pop(incidental, None)
    config["architectures"] = _architectures(model, config.get("architectures"))
    state = model.state_dict()
    config["tie_word_embeddings"] = _drop_tied_head(model, state)
    tensors = {}
    for key, value in tidied(_as_saved(model, state), f"this {kind}").items():
        if value.is_meta:
            raise CheckpointError(f"{key} of this {kind} is not loaded; give its folder or hub id")
        if HASH_CONSTANT.search(key):
            tensors[key] = as_digits(key, value.tolist())
            continue
        dtype = float_type(key, str(value.dtype).removeprefix("torch."), f"this {kind}")
        if dtype is not None:
            tensors[key] = Tensor(key, tuple(value.shape), dtype, partial(_values, value, dtype))
    generation = getattr(model, "generation_config", None)
    given = generation.to_diff_dict() if generation else {}
    settings = generation_settings(given)
    return Checkpoint(
        name, config, tensors, {**settings, "eos_token_id": given.get("eos_token_id")}
    )


def _architectures(model: Any, listed: list[str] | None) -> list[str] | None:
    """The config may be that of a checkpoint which was loaded with another head."""
    task = "ForSequenceClassification"
    own = [kind.__name__ for kind in type(model).__mro__ if kind.__name__.endswith(task)]
    return own[:1] or (listed and [name for name in listed if not name.endswith(task)])


def _drop_tied_head(model: Any, state: dict[str, Any]) -> bool:
    """Goes by the weights themselves, which a caller may have tied or untied by hand."""
    head = model.get_output_embeddings()
    if head is None:
        return bool(getattr(model.config, "tie_word_embeddings", False))
    if head.weight is not model.get_input_embeddings().weight:
        return False
    for path, module in model.named_modules():
        if module is head:
            state.pop(f"{path}.weight", None)
    return True


def _as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Since version 5, transformers renames and fuses some weights as it loads them."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return state
    return dict(revert_weight_conversion(model, state))


def _values(tensor: Any, dtype: FloatType) -> NDArray[Any]:
    import torch

    tensor = tensor.detach().cpu()
    bits = tensor.view(torch.int16) if dtype == "bfloat16" else tensor  # numpy lacks bfloat16
    values: NDArray[Any] = bits.numpy().view(numpy_type(dtype))
    values.flags.writeable = False
    return values
