"""Checkpoints from which a killed training goes on.

Trainer would pickle the optimizer's state, so it saves the adapter alone, and this adds the rest.
"""

import os
import shutil
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from qiln.training.lora import Callback

SAVE_SECONDS = 30.0
_MOST_TIME_SAVING = 0.02
_OPTIMIZER = "optimizer.safetensors"  # written last, so a checkpoint that has it is whole


class Resuming(Callback):  # type: ignore[misc]
    """For a Trainer with `save_only_model`, and `folder` as its `output_dir`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        whole = (file.parent for file in folder.glob(f"checkpoint-*/{_OPTIMIZER}"))
        self.latest = max(whole, key=_step_of, default=None)
        self.step = _step_of(self.latest) if self.latest else 0

    def on_train_begin(self, *state: Any, optimizer: Any, lr_scheduler: Any, **others: Any) -> None:
        self._asked = time.monotonic()
        self._due = self._asked + SAVE_SECONDS
        if self.latest is None:
            return
        moments: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, tensor in load_file(self.latest / _OPTIMIZER).items():
            number, _, name = key.partition(".")
            moments[int(number)][name] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(moments)})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
            for _ in range(self.step):
                lr_scheduler.step()

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        torch.manual_seed(args.seed + state.global_step)  # so dropout needs no saved state

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._asked = time.monotonic()
        control.should_save = self._asked >= self._due and state.global_step < state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, optimizer: Any, **others: Any) -> None:
        folder = self._folder / f"checkpoint-{state.global_step}"
        moments = optimizer.state_dict()["state"].items()
        tensors = {f"{n}.{name}": each for n, parts in moments for name, each in parts.items()}
        save_file(tensors, folder / "draft")
        os.replace(folder / "draft", folder / _OPTIMIZER)
        for older in set(self._folder.glob("checkpoint-*")) - {folder}:
            (older / _OPTIMIZER).unlink(missing_ok=True)
            shutil.rmtree(older)
        now = time.monotonic()
        self._due = now + max(SAVE_SECONDS, (now - self._asked) / _MOST_TIME_SAVING)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])
