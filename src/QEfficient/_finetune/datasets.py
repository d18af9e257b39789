"""Upstream's data sets, as rows of `input_ids` and `labels`."""

import json
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from QEfficient._errors import DatasetConfigError, MissingFileError, optional_library
from QEfficient._finetune.settings import Settings
from qiln.checkpoint.files import read_text
from qiln.errors import RequestError
from qiln.progress import warn
from qiln.training.examples import ExamplesFile, read_answered
from qiln.training.lora import Row, padded
from qiln.training.turns import NO_LOSS
from qiln.wording import first_line

Pairs = list[tuple[str, Any]]  # a prompt with its reply, or a text with its class

# The two prompts of Stanford's Alpaca data, which a model that is trained on it must be given.
_ALPACA = (
    "Below is an instruction that describes a task{context}. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{instruction}\n\n{input}### Response:"
)
_WITH_INPUT = ", paired with an input that provides further context"


@dataclass(frozen=True)
class Data:
    train: Sequence[Row]
    validation: Sequence[Row]
    collate: Callable[[Sequence[Row]], Any]


def load_data(settings: Settings, config: Mapping[str, Any], tokenizer: Any, most: int) -> Data:
    """`most` is the longest row, in tokens."""
    collate = partial(padded, pad_id=tokenizer.pad_token_id)
    if settings.dataset == "custom_dataset":
        own = SimpleNamespace(**{"train_split": "train", "test_split": "validation", **config})
        rows = partial(_function(config, "preproc_file"), own, tokenizer)
        return Data(
            rows(own.train_split, settings.context_length),
            rows(own.test_split, settings.context_length) if settings.run_validation else [],
            _function(config, "collate_file")(tokenizer) if config.get("collate_file") else collate,
        )
    read = {"alpaca": _alpaca, "grammar": _grammar, "gsm8k": _gsm8k, "imdb": _imdb}
    tokenise = _classified if settings.classifies else _answered
    train, validation = read[settings.dataset.removesuffix("_dataset")](config)
    return Data(tokenise(train, tokenizer, most), tokenise(validation, tokenizer, most), collate)


def _function(config: Mapping[str, Any], key: str) -> Any:
    """From the caller's own file."""
    path, _, name = str(config.get(key, "")).rpartition(":")
    if not path.endswith(".py"):
        raise DatasetConfigError(f"custom_dataset_config must give {key} as file.py:function")
    if not callable(function := runpy.run_path(_existing(path, f"mend {key}")).get(name)):
        raise DatasetConfigError(f"{path} has no function {name!r}")
    return function


def _answered(pairs: Pairs, tokenizer: Any, most: int) -> list[Row]:
    rows: list[Row] = []
    for prompt, reply in pairs:
        asked, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + reply)
        if whole[: len(asked)] != asked:  # the prompt's tokens must be those that it has alone
            whole = asked + tokenizer.encode(reply, add_special_tokens=False)
        ids = [*whole, tokenizer.eos_token_id][:most]
        if len(ids) > len(asked):
            rows.append({"input_ids": ids, "labels": [NO_LOSS] * len(asked) + ids[len(asked) :]})
    if len(rows) < len(pairs):
        warn(f"{len(pairs) - len(rows)} rows are left out, as their prompts fill {most} tokens")
    return rows


def _classified(pairs: Pairs, tokenizer: Any, most: int) -> list[Row]:
    encode = partial(tokenizer.encode, truncation=True, max_length=most)
    return [{"input_ids": encode(text), "labels": [label]} for text, label in pairs]


def _alpaca(config: Mapping[str, Any]) -> tuple[Pairs, Pairs]:
    path = config.get("data_path", "dataset/alpaca_data.json")
    text = read_text(Path(_existing(path, "it is in GitHub's tatsu-lab/stanford_alpaca")))

    def prompt(row: Mapping[str, str]) -> str:
        given = row.get("input")
        context, more = (_WITH_INPUT, f"### Input:\n{given}\n\n") if given else ("", "")
        return _ALPACA.format(context=context, instruction=row["instruction"], input=more)

    try:
        return _split([(prompt(row), str(row["output"])) for row in json.loads(text)])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RequestError(
            f"{path} must be a JSON list of objects with instruction and output ({error!r})"
        ) from None


def _grammar(config: Mapping[str, Any]) -> tuple[Pairs, Pairs]:
    path = config.get("data_path", "datasets_grammar/grammar_train.csv")
    source = ExamplesFile(
        _existing(path, "it needs the columns input and target"),
        prompt_template="Correct this to standard English: {input}\n---\nCorrected: ",
    )
    return _split([(each.text, each.answer) for each in read_answered(source, "target", False)])


def _gsm8k(config: Mapping[str, Any]) -> tuple[Pairs, Pairs]:
    train, test = (
        [(f"Question: {row['question']}\nAnswer:", f" {row['answer']}") for row in split]
        for split in _from_hub(config, "openai/gsm8k", "main")
    )
    return train, test


def _imdb(config: Mapping[str, Any]) -> tuple[Pairs, Pairs]:
    """Its files are sorted by class."""
    train, test = (
        [(row["text"], row["label"]) for row in split.shuffle(seed=42)]
        for split in _from_hub(config, "stanfordnlp/imdb")
    )
    return train, test[:1000]


def _from_hub(config: Mapping[str, Any], *name: str) -> list[Any]:
    datasets = optional_library("datasets", "datasets")
    splits = config.get("train_split", "train"), config.get("test_split", "test")
    try:
        return [datasets.load_dataset(*name, split=split) for split in splits]
    except (OSError, ValueError) as error:
        raise MissingFileError(f"cannot download {name[0]}: {first_line(error)}") from error


def _split(pairs: Pairs) -> tuple[Pairs, Pairs]:
    count = max(len(pairs) // 20, 1)
    return pairs[count:], pairs[:count]


def _existing(path: str, advice: str) -> str:
    if not Path(path).is_file():
        raise MissingFileError(f"there is no file {path}; {advice}")
    return path
