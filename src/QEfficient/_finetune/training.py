"""Upstream's schedule, folders and metrics: a run of the Trainer for each epoch, in file order."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from QEfficient._finetune.datasets import Data, load_data
from QEfficient._finetune.model import load_model, load_tokenizer
from QEfficient._finetune.settings import Settings
from qiln.errors import OptionError, RequestError
from qiln.pipeline import recipe_for
from qiln.progress import notice
from qiln.store.disk import write_atomically, writing_to
from qiln.training import lora
from qiln.training.folder import training_folder

_LISTS = [
    f"{part}_{span}_{what}"
    for part in ("train", "val")
    for span in ("step", "epoch")
    for what in ("loss", "metric")
]


def finetune(
    settings: Settings, chosen: Mapping[str, Any], dataset: Mapping[str, Any]
) -> dict[str, Any]:
    if on_card := settings.device.startswith("qaic"):
        notice("Qiln does not train on a card, so this runs on CUDA if there is one, or the CPU")
    device = lora.choose_device(None if on_card else settings.device)
    out = Path(f"{settings.output_dir}_node_rank_0")
    for earlier in (*out.glob("complete_epoch_*"), *out.glob("trained_weights/*/*")):
        with training_folder(earlier):
            pass  # refuses somebody else's, before the work
    lora.prepare(settings.seed, None)
    recipe = recipe_for(settings.model_name)
    tokenizer, longest = load_tokenizer(settings, recipe), recipe.model.info.trained_context
    data = load_data(settings, dataset, tokenizer, min(settings.context_length or longest, longest))
    if not len(data.train) or (settings.run_validation and not len(data.validation)):
        raise RequestError(
            f"too few rows: {len(data.train)} to train on, and {len(data.validation)} to validate"
        )
    half = settings.use_autocast and lora.in_bfloat16(device)
    classifier = {
        "num_labels": dataset.get("num_labels", 2),
        "pad_token_id": tokenizer.pad_token_id,
    }
    model = load_model(settings, recipe, chosen, half, **classifier if settings.classifies else {})
    return _Run(settings, model.to(device), tokenizer, data, out).train(device, half)


class _InOrder(torch.utils.data.IterableDataset[lora.Row]):
    """Trainer shuffles any other kind of data set."""

    def __init__(self, rows: Sequence[lora.Row], places: range) -> None:
        self._rows, self._places = rows, places

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[lora.Row]:
        return map(self._rows.__getitem__, self._places)


class _Run(lora.Callback):  # type: ignore[misc]
    """A step, upstream, is one batch, whether or not the optimizer follows it."""

    def __init__(self, settings: Settings, model: Any, tokenizer: Any, data: Data, out: Path):
        self._settings, self._model, self._tokenizer = settings, model, tokenizer
        self._data, self._out = data, out
        self._metrics: dict[str, list[float]] = {name: [] for name in _LISTS}
        self._file = out / f"metrics_data_node_0_rank_0-{datetime.now():%Y-%m-%d_%H-%M-%S}.json"
        self._epoch, self._step = _resume_point(settings.from_peft_checkpoint)
        self._converged = 0
        self._saving: list[float] = []
        model.register_forward_hook(self._record, with_kwargs=True)

    def train(self, device: str, half: bool) -> dict[str, Any]:
        settings, rows, times = self._settings, self._data.train, []
        size, trained = settings.train_batch_size, self._model.parameters()
        optimizer = torch.optim.AdamW(
            [each for each in trained if each.requires_grad], weight_decay=settings.weight_decay
        )
        per_epoch = math.ceil(len(rows) / size)
        most = settings.max_train_step or per_epoch * settings.num_epochs
        for self._epoch in range(self._epoch, settings.num_epochs):  # noqa: B020
            stop = min(len(rows), (most - self._epoch * per_epoch) * size)
            if places := range(self._step * size, stop):
                began = time.perf_counter()
                self._train_on(_InOrder(rows, places), optimizer, device, half)
                times.append(time.perf_counter() - began)
                self._end_epoch(math.ceil(len(places) / size), device)
            self._step = 0
            if self._converged >= settings.convergence_counter:
                notice(f"the loss has stayed under {settings.convergence_loss}, so training ends")
                break
        if not times:
            raise OptionError("from_peft_checkpoint has had every step; raise num_epochs")
        return self._results(fmean(times))

    def on_substep_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        settings, loss = self._settings, self._metrics["train_step_loss"][-1]
        self._step += 1
        self._converged = self._converged + 1 if loss <= settings.convergence_loss else 0
        control.should_training_stop |= self._converged >= settings.convergence_counter
        if self._step % settings.intermediate_step_save == 0:
            self._save(f"trained_weights/epoch_{self._epoch + 1}/step_{self._step}")

    on_step_end = on_substep_end

    def _train_on(self, rows: _InOrder, optimizer: Any, device: str, half: bool) -> None:
        settings, (group,) = self._settings, optimizer.param_groups
        group["lr"] = group["initial_lr"] = settings.lr * settings.gamma**self._epoch
        arguments = {
            "output_dir": str(self._out),
            "num_train_epochs": 1,
            "per_device_train_batch_size": settings.train_batch_size,
            "gradient_accumulation_steps": settings.gradient_accumulation_steps,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
            "seed": settings.seed + self._epoch,
            "accelerator_config": {"dispatch_batches": False},
        }
        parts = {"data_collator": self._data.collate, "optimizers": (optimizer, None)}
        with writing_to(self._out):
            trainer = lora.make_trainer(
                self._model, device, half, arguments, train_dataset=rows, callbacks=[self], **parts
            )
        trainer.model_accepts_loss_kwargs = False  # each batch counts alike, as upstream
        lora.run(trainer)

    def _record(self, model: Any, args: Any, batch: Any, outputs: Any) -> None:
        part, loss = "train" if model.training else "val", float(outputs.loss.detach())
        metric = _perplexity(loss)
        if self._settings.classifies:
            metric = float((outputs.logits.argmax(-1) == batch["labels"].flatten()).float().mean())
        self._metrics[f"{part}_step_loss"].append(loss)
        self._metrics[f"{part}_step_metric"].append(metric)

    def _end_epoch(self, steps: int, device: str) -> None:
        settings, rows = self._settings, self._data.validation
        self._close_epoch("train", steps)
        if settings.run_validation:
            size = settings.val_batch_size
            firsts = range(0, len(rows), size)[: settings.max_eval_step or None]
            self._model.eval()
            for first in firsts:
                batch = self._data.collate(
                    [rows[n] for n in range(len(rows))[first : first + size]]
                )
                with torch.no_grad():
                    self._model(**{name: each.to(device) for name, each in batch.items()})
            self._close_epoch("val", len(firsts))
        if settings.save_model:
            self._save(f"complete_epoch_{self._epoch + 1}")
        if settings.save_metrics:
            with writing_to(self._out):
                write_atomically(self._file, json.dumps(self._metrics))

    def _close_epoch(self, part: str, steps: int) -> None:
        loss, metric = (
            fmean(self._metrics[f"{part}_step_{x}"][-steps:]) for x in ("loss", "metric")
        )
        metric = metric if self._settings.classifies else _perplexity(loss)
        self._metrics[f"{part}_epoch_loss"].append(loss)
        self._metrics[f"{part}_epoch_metric"].append(metric)
        name = "accuracy" if self._settings.classifies else "perplexity"
        notice(f"epoch {self._epoch + 1}, {part}: loss {loss:.4f}, {name} {metric:.4f}")

    def _save(self, name: str) -> None:
        began = time.perf_counter()
        with training_folder(self._out / name) as folder:
            folder.publish(self._write)
        self._saving.append(time.perf_counter() - began)

    def _write(self, folder: Path) -> None:
        if self._settings.use_peft:
            return lora.save_adapter(self._model, folder)
        self._model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def _results(self, epoch_time: float) -> dict[str, Any]:
        results: dict[str, Any] = {}
        parts = {"train": "train"} | ({"eval": "val"} if self._settings.run_validation else {})
        for name, part in parts.items():
            for what in ("loss", "metric"):
                last = self._metrics[f"{part}_epoch_{what}"][-1]
                results[f"last_epoch_{name}_{what}"] = torch.tensor(last)
                results[f"{name}_step_{what}"] = self._metrics[f"{part}_step_{what}"]
        results |= {"avg_epoch_time": epoch_time, "avg_checkpoint_time": fmean(self._saving or [0])}
        return results | (
            {"metrics_filename": str(self._file)} if self._settings.save_metrics else {}
        )


def _resume_point(checkpoint: str | None) -> tuple[int, int]:
    """How many epochs are done, and how many steps of the next. Its folder's name tells."""
    name = Path(checkpoint or "").as_posix()
    if found := re.search(r"epoch_([1-9]\d*)/step_(\d+)$", name):
        return int(found[1]) - 1, int(found[2])
    found = re.search(r"complete_epoch_(\d+)$", name)
    return int(found[1]) if found else 0, 0


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
