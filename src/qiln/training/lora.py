"""What every LoRA training shares: transformers' Trainer around a PEFT model, with progress."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qiln.adapters.reader import AdapterTensors
from qiln.errors import CapacityError, OptionError, QilnError, UnsupportedError
from qiln.pipeline.recipe import Recipe
from qiln.progress import notice
from qiln.training.folder import portable_name
from qiln.training.turns import NO_LOSS
from qiln.wording import first_line, install_command

try:
    import peft
    import torch
    import transformers
except ImportError as error:
    raise UnsupportedError(
        f"training an adapter needs PEFT ({first_line(error)}): {install_command('torch')}"
    ) from error

Row = Mapping[str, Any]  # input_ids and labels
Callback: Any = transformers.TrainerCallback

_REPORT_SECONDS = 10


def choose_device(name: str | None) -> str:
    """Trainer always takes the first GPU that it can see."""
    has_cuda = torch.cuda.is_available()
    if name not in (None, "cpu", "cuda", "cuda:0"):
        raise OptionError(
            f"training runs on cpu or cuda, not {name!r}; CUDA_VISIBLE_DEVICES chooses the GPU"
        )
    if name and name != "cpu" and not has_cuda:
        raise OptionError("torch finds no CUDA device here; train on cpu, or install a CUDA build")
    return "cuda" if has_cuda and name != "cpu" else "cpu"


def in_bfloat16(device: str) -> bool:
    return device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def prepare(seed: int, threads: int | None) -> None:
    transformers.set_seed(seed)
    if threads is not None:
        torch.set_num_threads(threads)


def load_base(
    recipe: Recipe, name: str, half: bool, kind: str = "CausalLM", **settings: Any
) -> Any:
    """From the files that Qiln has vetted, so no pickle is opened and no code is run."""
    if recipe.is_gguf or recipe.checkpoint.config.get("quantization_config"):
        raise UnsupportedError(
            f"{name} is quantised; train on its float checkpoint, and load the adapter onto either"
        )
    transformers.utils.logging.disable_progress_bar()
    try:
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            recipe.folder, use_safetensors=True, trust_remote_code=False, **settings
        )
    except (ValueError, OSError) as error:
        raise UnsupportedError(f"transformers cannot load {name}: {first_line(error)}") from error
    model.config.use_cache = False
    model.name_or_path = model.config.name_or_path = portable_name(name)
    return model.to(torch.bfloat16 if half else torch.float32)


def with_lora(model: Any, revision: str | None = None, **settings: Any) -> Any:
    if any(isinstance(each, transformers.Conv1D) for each in model.modules()):
        settings["fan_in_fan_out"] = True
    try:
        return peft.get_peft_model(model, peft.LoraConfig(**settings), revision=revision)
    except (ValueError, TypeError) as error:
        raise OptionError(f"PEFT refuses these LoRA settings: {first_line(error, 300)}") from error


def as_tensors(model: Any) -> AdapterTensors:
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return AdapterTensors(model.active_peft_config, tensors)


def save_adapter(model: Any, folder: Path) -> None:
    model.save_pretrained(os.fspath(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form


def padded(rows: Sequence[Row], pad_id: int = 0) -> dict[str, Any]:
    """Labels are one for each token, or one for the whole row."""

    def column(values: list[Any], filler: int) -> Any:
        tensors = [torch.as_tensor(each, dtype=torch.long).reshape(-1) for each in values]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    masks = [row.get("attention_mask", [1] * len(row["input_ids"])) for row in rows]
    return {
        "input_ids": column([row["input_ids"] for row in rows], pad_id),
        "attention_mask": column(masks, 0),
        "labels": column([row["labels"] for row in rows], NO_LOSS),
    }


def make_trainer(
    model: Any, device: str, half: bool, arguments: Mapping[str, Any], **parts: Any
) -> Any:
    """It reports to nobody, and saves only when a callback asks."""
    usual = {
        "use_cpu": device == "cpu",
        "bf16": half,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "remove_unused_columns": False,
        "label_names": ["labels"],
        "dataloader_pin_memory": device == "cuda",
    }
    settings = transformers.TrainingArguments(**{**usual, **arguments})
    settings._n_gpu = min(settings.n_gpu, 1)  # or each GPU would get a batch of that size
    trainer = transformers.Trainer(model, settings, **{"data_collator": padded, **parts})
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(_Progress())
    return trainer


def mean_loss(trainer: Any, rows: Sequence[Row]) -> float:
    """For each token that has a label. Trainer's own figure is a mean of batches' means."""
    model, total, count = trainer.model.eval(), 0.0, 0
    for batch in trainer.get_eval_dataloader(sorted(rows, key=lambda row: len(row["labels"]))):
        tokens = int((batch["labels"] != NO_LOSS).sum())
        with torch.no_grad():
            total, count = total + float(model(**batch).loss) * tokens, count + tokens
    return total / count


def run(trainer: Any, checkpoint: Path | None = None) -> None:
    try:
        trainer.train(resume_from_checkpoint=checkpoint and os.fspath(checkpoint))
    except torch.OutOfMemoryError as error:
        raise CapacityError(
            "the GPU's memory is full; train on shorter examples, or a smaller model"
        ) from error


class _Progress(Callback):  # type: ignore[misc]
    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._began, self._first, self._told = time.monotonic(), state.global_step, 0.0
        self._losses: list[float] = []

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **others: Any) -> None:
        if "loss" not in logs:
            return
        step, now, loss = state.global_step, time.monotonic(), float(logs["loss"])
        if not abs(loss) < float("inf"):
            raise QilnError(f"the loss is not finite at step {step}; lower the learning rate")
        self._losses.append(loss)
        if now - self._told >= _REPORT_SECONDS or step == state.max_steps:
            left = (now - self._began) / (step - self._first) * (state.max_steps - step)
            loss = sum(self._losses) / len(self._losses)
            notice(f"step {step} of {state.max_steps}: loss {loss:.3f}, {_duration(left)} left")
            self._told, self._losses = now, []


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
