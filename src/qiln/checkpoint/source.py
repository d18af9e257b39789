"""A checkpoint, whether it lies in a folder, on the hub or in memory."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qiln.checkpoint.files import read_json
from qiln.checkpoint.hub import Repository
from qiln.checkpoint.layout import (
    CONFIG,
    FEATURE_EXTRACTOR,
    GENERATION_CONFIG,
    IMAGE_PROCESSOR,
    PROCESSOR_FILES,
    QUANTISATION_FILES,
    SAMPLING_SETTINGS,
    pooling_files,
    tokenizer_files,
)
from qiln.checkpoint.tidying import tidied
from qiln.checkpoint.weights import (
    INDEX_FILE,
    SINGLE_FILE,
    float_tensors,
    read_index,
    read_shards,
    weight_files,
)
from qiln.errors import CheckpointError, QilnError, UnsupportedError
from qiln.progress import notice, warn
from qiln.store.cache import Cache, cache_key
from qiln.store.digests import bytes_digest, digest_of, file_digest
from qiln.store.disk import read_or_empty, try_write

if TYPE_CHECKING:
    from qiln.checkpoint.gguf.pairing import Pairing
    from qiln.tensor import Tensor


@dataclass(eq=False, repr=False)
class TensorUse:
    """Tests for the names of tensors."""

    spare: Callable[[str], bool]  # the model runs without it
    optional: Callable[[str], bool]  # it is spare, but is used if it can be had and read


Vet = Callable[[dict[str, Any]], TensorUse]  # or it refuses the config


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    config: dict[str, Any] = field(repr=False)  # as in config.json
    tensors: "Mapping[str, Tensor]" = field(repr=False)
    generation_config: dict[str, Any] = field(default_factory=dict, repr=False)
    tokenizer: Any = None  # a Tokenizer or None, which the pipeline adds: it is a layer above
    no_pictures: str = ""  # why a tower that came with it was left out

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
        ids = [] if listed is None else eos_ids(listed, self.name)
        return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)


def eos_ids(listed: Any, holder: str) -> list[int]:
    ids = list(listed) if isinstance(listed, list | tuple) else [listed]
    if not all(type(token) is int for token in ids):
        raise CheckpointError(
            f"eos_token_id of {holder} must be a token id or a list of them, not {listed!r}"
        )
    return ids


def fetch_config(repository: Repository) -> dict[str, Any]:
    """Of safetensors, as it would be for float weights."""
    from qiln.checkpoint.quantised.settings import float_config

    _refuse_other_repositories(repository)
    repository.fetch([CONFIG, *_beside_config(repository)])
    return float_config(_read_config(repository.folder))


def fetch_checkpoint(repository: Repository, vet: Vet) -> list[str]:
    """Downloads the config, lets `vet` refuse it, then downloads the rest. Returns the names."""
    if not is_gguf(repository):
        vet(fetch_config(repository))
        repository.fetch(_index(repository))
    names = _needed(repository, vet)
    mmproj = mmproj_of(repository, names)
    required = [name for name in names if not mmproj or name != mmproj.file]
    repository.fetch(required)
    try:
        if mmproj:
            repository.fetch([mmproj.file])
    except CheckpointError as error:  # text can do without it
        warn(str(error))
        return required
    return names


def files_at_hand(repository: Repository, vet: Vet) -> list[str] | None:
    """The checkpoint's files, if all of them are on this machine."""
    try:
        names = _needed(repository, vet)
    except QilnError:  # `fetch_checkpoint` will find the most useful complaint
        return None
    return names if repository.has(names) else None


def files_digest(repository: Repository, names: list[str], digest_cache: Path) -> str:
    digests, mmproj = {}, mmproj_of(repository, names)
    for name in names:
        try:
            digests[name] = file_digest(repository.folder / name, digest_cache)
        except OSError as error:
            if not mmproj or name != mmproj.file:
                raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error
    if mmproj:  # the same files make another model where it is in doubt or could not be had
        digests[mmproj.file] = f"{digests.get(mmproj.file)} {mmproj.certain}"
    return digest_of(digests)


def mmproj_of(repository: Repository, names: list[str]) -> "Pairing | None":
    """`names` are the checkpoint's files."""
    if not is_gguf(repository):
        return None
    from qiln.checkpoint.gguf.pairing import mmproj_for

    return mmproj_for(names[0], repository.files, published=repository.hub is not None)


def is_gguf(repository: Repository) -> bool:
    """Safetensors win over GGUF files beside them, unless the name chooses one."""
    offered = repository.files
    return repository.selection is not None or (
        any(file.endswith(".gguf") for file in offered)
        and not (CONFIG in offered and offered & {SINGLE_FILE, INDEX_FILE})
    )


def read_checkpoint(name: str, folder: Path, files: Collection[str], vet: Vet) -> Checkpoint:
    """Reads a folder of safetensors, but not its tokenizer."""
    from qiln.checkpoint.generation import generation_settings
    from qiln.checkpoint.mlx_layout import as_transformers
    from qiln.checkpoint.quantised import unpack
    from qiln.checkpoint.quantised.settings import float_config
    from qiln.checkpoint.sentence import read_modules

    config, use = _read_config(folder), _vetted(folder, vet)
    shards = [file for file in weight_files(folder, files, name) if file in files]
    arrays = {
        key: replace(array, name=key)
        for key, array in tidied(read_shards(folder, shards), name).items()
    }
    optional = {key: arrays.pop(key) for key in list(arrays) if use.optional(key)}
    # Assembling reports the unused ones, whose values and so whose types do not matter.
    spare = {
        key: replace(arrays.pop(key), dtype="float32") for key in list(arrays) if use.spare(key)
    }
    weights, rest = unpack(config, arrays, str(folder))
    tensors = as_transformers(config, weights | float_tensors(rest | spare, str(folder)))
    try:
        if optional:
            weights, rest = unpack(config, optional, str(folder))
            tensors |= {**weights, **float_tensors(rest, str(folder))}
    except (CheckpointError, UnsupportedError) as error:
        notice(f"This model will go without its draft head: {error}.")
    if modules := pooling_files(files):
        config["sentence_transformers"], dense = read_modules(folder, modules)
        config |= config["sentence_transformers"].pop("config_args", {})
        tensors |= dense
    generation = read_json(folder / GENERATION_CONFIG, optional=True)
    if GENERATION_CONFIG not in files:
        generation = generation_settings(config)
    return Checkpoint(name, float_config(config), tensors, generation)


def _beside_config(repository: Repository) -> list[str]:
    return [name for name in (*PROCESSOR_FILES, *QUANTISATION_FILES) if name in repository.files]


def _read_config(folder: Path) -> dict[str, Any]:
    """As in transformers, processor_config.json's part for pictures wins over the other file."""
    config = read_json(folder / CONFIG)
    alone, whole = (read_json(folder / name, optional=True) for name in PROCESSOR_FILES)
    if isinstance(sound := whole.get(FEATURE_EXTRACTOR), dict):
        config[FEATURE_EXTRACTOR] = sound
    if isinstance(pictures := whole.pop(IMAGE_PROCESSOR, None) or alone or None, dict):
        config[IMAGE_PROCESSOR] = whole | pictures
    if files := [folder / name for name in QUANTISATION_FILES if (folder / name).exists()]:
        from qiln.checkpoint.quantised.settings import with_own_settings

        return with_own_settings(config, read_json(files[0]))
    return config


def _vetted(folder: Path, vet: Vet) -> TensorUse:
    from qiln.checkpoint.quantised.settings import float_config

    return vet(float_config(_read_config(folder)))


def _index(repository: Repository) -> list[str]:
    sharded = INDEX_FILE in repository.files and SINGLE_FILE not in repository.files
    return [INDEX_FILE] if sharded else []


def _needed(repository: Repository, vet: Vet) -> list[str]:
    offered = repository.files
    try:
        if is_gguf(repository):
            from qiln.checkpoint.gguf.choosing import chosen_files

            parts = chosen_files(offered, repository.selection, repository.name)
            mmproj = mmproj_of(repository, parts)
            return [*parts, mmproj.file] if mmproj else parts
        weights = weight_files(repository.folder, offered, repository.name)
    except CheckpointError as error:
        if repository.unreachable:
            raise CheckpointError(repository.unreachable) from error
        raise
    if _index(repository) and not repository.has(weights):
        weights = _shards_in_use(repository.folder, offered, vet)
    generation = [GENERATION_CONFIG] if GENERATION_CONFIG in offered else []
    small = [*generation, *tokenizer_files(offered), *pooling_files(offered)]
    small += _beside_config(repository)
    return [CONFIG, *small, *_index(repository), *weights]


def _shards_in_use(folder: Path, offered: Collection[str], vet: Vet) -> list[str]:
    """Leaves out those whose modules are all passed over. It is cached, for warm starts."""
    index = read_index(folder)
    there = sorted({file for file in index.values() if file in offered})
    saved = Cache().digests / f"hub-{cache_key([_read_config(folder), index, there])}"
    if shards := read_or_empty(saved).splitlines():
        return shards
    use = _vetted(folder, vet)
    needed = {file for name, file in index.items() if not use.spare(name)}
    shards = sorted(
        needed | {file for name, file in index.items() if use.optional(name) and file in there}
    )
    try_write(saved, "\n".join(shards))
    return shards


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
    raise CheckpointError(f"{name} is not a checkpoint, export or package: it has no {CONFIG}")
