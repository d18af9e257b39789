"""A checkpoint, whether it lies in a folder, on the hub or in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qiln.checkpoint.files import read_json
from qiln.checkpoint.hub import Repository
from qiln.checkpoint.layout import CONFIG, GENERATION_CONFIG, SAMPLING_SETTINGS, tokenizer_files
from qiln.checkpoint.weights import INDEX_FILE, SINGLE_FILE, read_weights, weight_files
from qiln.errors import CheckpointError, QilnError, UnsupportedError
from qiln.store.digests import bytes_digest, digest_of, file_digest

if TYPE_CHECKING:
    from qiln.tensor import Tensor
    from qiln.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    config: dict[str, Any] = field(repr=False)  # as in config.json
    tensors: "Mapping[str, Tensor]" = field(repr=False)
    generation_config: dict[str, Any] = field(default_factory=dict, repr=False)
    tokenizer: "Tokenizer | None" = None

    def digest(self) -> str:
        """Reads every tensor. For a checkpoint in files, `files_digest` is far cheaper."""
        import numpy as np

        tensors = {
            name: [t.shape, t.dtype, bytes_digest([np.ravel(t.read()).view(np.uint8)])]
            for name, t in self.tensors.items()
        }
        tokenizer = self.tokenizer and self.tokenizer.as_files()
        return digest_of([self.config, self.generation_config, tensors, tokenizer])

    def sampling(self) -> dict[str, float]:
        """The settings that the model's author recommends."""
        given = {name: self.generation_config.get(name) for name in SAMPLING_SETTINGS}
        return {name: value for name, value in given.items() if isinstance(value, int | float)}

    def stop_ids(self, vocab_size: int) -> tuple[int, ...]:
        """Those that it lists. As in transformers, generation_config.json wins over config.json."""
        listed = self.generation_config.get("eos_token_id")
        if listed is None:
            text_config = self.config.get("text_config")
            nested = text_config.get("eos_token_id") if isinstance(text_config, dict) else None
            listed = self.config.get("eos_token_id")
            listed = nested if listed is None else listed
        ids = listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]
        if not all(type(token) is int for token in ids):
            raise CheckpointError(
                f"eos_token_id of {self.name} must be a token id or a list of them, not {listed!r}"
            )
        return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)


def fetch_checkpoint(repository: Repository, vet: Callable[[dict[str, Any]], object]) -> list[str]:
    """Downloads the config, lets `vet` refuse it, then downloads the rest. Returns the names."""
    _refuse_other_repositories(repository)
    repository.fetch([CONFIG])
    vet(read_json(repository.folder / CONFIG))
    repository.fetch(_index(repository))
    names = _needed(repository)
    repository.fetch(names)
    return names


def files_at_hand(repository: Repository) -> list[str] | None:
    """The checkpoint's files, if all of them are on this machine."""
    try:
        names = _needed(repository)
    except QilnError:  # `fetch_checkpoint` will find the most useful complaint
        return None
    return names if repository.has(names) else None


def files_digest(repository: Repository, names: list[str], digest_cache: Path) -> str:
    try:
        return digest_of(
            {name: file_digest(repository.folder / name, digest_cache) for name in names}
        )
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error


def read_checkpoint(name: str, folder: Path, tokenizer: "Tokenizer | None" = None) -> Checkpoint:
    return Checkpoint(
        name,
        read_json(folder / CONFIG),
        read_weights(folder),
        read_json(folder / GENERATION_CONFIG, optional=True),
        tokenizer,
    )


def _index(repository: Repository) -> list[str]:
    sharded = INDEX_FILE in repository.files and SINGLE_FILE not in repository.files
    return [INDEX_FILE] if sharded else []


def _needed(repository: Repository) -> list[str]:
    offered = repository.files
    try:
        weights = weight_files(repository.folder, offered, repository.name)
    except CheckpointError as error:
        if repository.unreachable:
            raise CheckpointError(repository.unreachable) from error
        raise
    generation = [GENERATION_CONFIG] if GENERATION_CONFIG in offered else []
    return [CONFIG, *generation, *tokenizer_files(offered), *_index(repository), *weights]


def _refuse_other_repositories(repository: Repository) -> None:
    name, offered = repository.name, repository.files
    if CONFIG in offered:
        return
    if repository.unreachable:
        raise CheckpointError(repository.unreachable)
    if "adapter_config.json" in offered:
        raise UnsupportedError(
            f"{name} is an adapter; give its base model, with --adapter NAME={name}"
        )
    if any(file.endswith(".gguf") for file in offered):
        weight_files(repository.folder, offered, name)
    raise CheckpointError(f"{name} is not a checkpoint, export or package: it has no {CONFIG}")
