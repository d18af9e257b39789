"""The flags of `finetune`, with upstream's defaults."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from QEfficient._errors import (
    DatasetConfigError,
    MissingFileError,
    NeedsAcceleratorError,
    NotOfferedError,
    UnknownKeywordError,
    optional_library,
)
from qiln.checkpoint.files import read_text
from qiln.errors import OptionError
from qiln.inputs import whole_number
from qiln.progress import notice
from qiln.wording import first_line, suggestion

LORA = {"r": 8, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.05}
DATASETS = ("alpaca_dataset", "gsm8k_dataset", "grammar_dataset", "imdb_dataset", "custom_dataset")
_LORA_KEYWORDS = (*LORA, "bias", "task_type", "inference_mode")
_DATASET_KEYWORDS = ("data_path", "train_split", "test_split", "num_labels")
_IDLE = (
    "num_workers_dataloader", "batching_strategy", "log_level", "grad_scaler", "dump_logs",
    "enable_sorting_for_ddp", "use_profiler", "opByOpVerifier",
)  # fmt: skip
_COUNTS = (
    "num_epochs", "train_batch_size", "val_batch_size", "gradient_accumulation_steps",
    "intermediate_step_save", "convergence_counter",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    model_name: str = "meta-llama/Llama-3.2-1B"
    tokenizer_name: str | None = None
    dataset: str = "alpaca_dataset"
    custom_dataset_config: str | None = None
    task_mode: str = "generation"
    device: str = "qaic"
    output_dir: str = "training_results"
    context_length: int | None = None
    num_epochs: int = 1
    train_batch_size: int = 1
    val_batch_size: int = 1
    num_workers_dataloader: int = 1
    gradient_accumulation_steps: int = 4
    max_train_step: int = 0
    max_eval_step: int = 0
    lr: float = 3e-4
    weight_decay: float = 0.0
    gamma: float = 0.85
    seed: int = 42
    peft_method: str = "lora"
    peft_config_file: str | None = None
    from_peft_checkpoint: str | None = None
    intermediate_step_save: int = 1000
    convergence_loss: float = 1e-4
    convergence_counter: int = 5
    batching_strategy: str = "padding"
    num_pp_stages: int = 1
    log_level: str = "INFO"
    run_validation: bool = True
    use_peft: bool = True
    use_autocast: bool = True
    grad_scaler: bool = True
    save_model: bool = True
    save_metrics: bool = True
    dump_logs: bool = True
    enable_sorting_for_ddp: bool = True
    gradient_checkpointing: bool = False
    enable_ddp: bool = False
    enable_pp: bool = False
    use_profiler: bool = False
    opByOpVerifier: bool = False

    def __post_init__(self) -> None:
        for name, choices in (
            ("dataset", DATASETS),
            ("task_mode", ("generation", "seq_classification")),
            ("peft_method", ("lora",)),
        ):
            if getattr(self, name) not in choices:
                raise OptionError(f"{name} is {' or '.join(choices)}, not {getattr(self, name)!r}")
        for name in (*_COUNTS, "max_train_step", "max_eval_step", "seed"):
            whole_number(name, getattr(self, name), OptionError, int(name in _COUNTS))
        if self.context_length is not None:
            whole_number("context_length", self.context_length, OptionError, 0)
        if not (self.lr > 0 and self.gamma > 0 and self.weight_decay >= 0):
            raise OptionError("lr and gamma must be above 0, and weight_decay must not be below it")
        if self.enable_ddp and self.device == "cpu":
            raise NeedsAcceleratorError("enable_ddp does not work on the cpu; leave it out")
        if self.enable_ddp or self.enable_pp or self.num_pp_stages != 1:
            raise NotOfferedError(
                "training runs on one device; leave out enable_ddp, enable_pp and num_pp_stages"
            )
        if self.from_peft_checkpoint and not self.use_peft:
            raise OptionError("from_peft_checkpoint needs use_peft")
        if self.dataset != "custom_dataset" and self.classifies != (self.dataset == "imdb_dataset"):
            raise OptionError(f"{self.dataset} does not suit task_mode {self.task_mode}")
        if idle := [name for name in _IDLE if getattr(self, name) != getattr(Settings, name)]:
            notice(f"no effect in Qiln, and none on the result: {', '.join(idle)}")

    @property
    def classifies(self) -> bool:
        return self.task_mode == "seq_classification"


def read_settings(given: Mapping[str, Any]) -> tuple[Settings, dict[str, Any], dict[str, Any]]:
    """With them come those for LoRA that the caller chose, and those of the data set."""
    own = [field.name for field in fields(Settings)]
    known = [*own, *_LORA_KEYWORDS, *_DATASET_KEYWORDS]
    for name in given.keys() - known:
        hint = suggestion(name, known) or "; leave it out"
        raise UnknownKeywordError(f"finetune does not take {name}{hint}")

    def picked(names: Any) -> dict[str, Any]:
        return {name: given[name] for name in names if given.get(name) is not None}

    settings, lora, dataset = Settings(**picked(own)), {}, {}
    if idle := picked(_unread_keywords(settings)):
        notice(f"no effect beside the other settings: {', '.join(idle)}")
    if settings.peft_config_file:
        lora = _read_config(settings.peft_config_file)
        if missing := [name for name in list(LORA)[:3] if name not in lora]:
            raise OptionError(f"{settings.peft_config_file} lacks {', '.join(missing)}")
    if settings.dataset == "custom_dataset":
        if not settings.custom_dataset_config:
            raise DatasetConfigError(
                "custom_dataset needs custom_dataset_config, a JSON or YAML file"
            )
        dataset = _read_config(settings.custom_dataset_config)
    return settings, lora | picked(_LORA_KEYWORDS), dataset | picked(_DATASET_KEYWORDS)


def _unread_keywords(settings: Settings) -> list[str]:
    names = [] if settings.classifies or settings.dataset == "custom_dataset" else ["num_labels"]
    if settings.from_peft_checkpoint or not settings.use_peft:  # no new adapter is made
        names += ["peft_config_file", *_LORA_KEYWORDS]
    if settings.dataset in ("alpaca_dataset", "grammar_dataset"):  # one file, which is split here
        names += ["custom_dataset_config", "train_split", "test_split"]
    elif settings.dataset != "custom_dataset":
        names += ["custom_dataset_config", "data_path"]
    return names


def _read_config(name: str) -> dict[str, Any]:
    path, yaml = Path(name), optional_library("yaml")
    if not path.is_file():
        raise MissingFileError(f"there is no file {name}")
    try:
        config = (json.loads if path.suffix == ".json" else yaml.safe_load)(read_text(path))
    except (ValueError, yaml.YAMLError) as error:
        raise OptionError(f"cannot read {name}: {first_line(error)}") from None
    if not isinstance(config, dict):
        raise OptionError(f"{name} must map names to values")
    return config
