"""Removes what trainers leave in a checkpoint, and transformers passes over as it loads one."""

import re
from collections.abc import Mapping
from typing import TypeVar

from qiln.errors import CheckpointError
from qiln.progress import notice

T = TypeVar("T")

# torch.compile, DistributedDataParallel, FSDP and activation checkpointing each wrap a module.
TRAINING_WRAPPER = re.compile(r"^(_orig_mod\.|module\.)+|(?<![^.])_(orig_mod|\w+_wrapped_module)\.")
# TRL's value head, and Transformer Engine's bookkeeping.
_LEFTOVER = re.compile(r"^(v_head|value_head)\.|\._extra_state$")
# Some releases of transformers nest a wrapper's tower, and its text model again, in the latter.
_NESTED = re.compile(
    r"^model\.(language_model\.)+(?=language_model\.|visual\.|vision_tower\.|multi_modal_projector\.)"
)


def tidied(tensors: Mapping[str, T], holder: str) -> dict[str, T]:
    renamed = {_NESTED.sub("model.", TRAINING_WRAPPER.sub("", k)): t for k, t in tensors.items()}
    if len(renamed) < len(tensors):
        raise CheckpointError(f"{holder} holds a tensor both with a wrapper's prefix and without")
    if wrapped := next(filter(None, map(TRAINING_WRAPPER.search, tensors)), None):
        notice(f"passing over {wrapped[0]!r}, which a trainer left in the tensors' names")
    if leftovers := sorted(filter(_LEFTOVER.search, renamed)):
        notice(
            f"passing over {len(leftovers)} tensors that only training uses: {leftovers[0]}, ..."
        )
    return {name: tensor for name, tensor in renamed.items() if not _LEFTOVER.search(name)}
