"""Tokenizers, downloads, and the sizes that a config implies."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from QEfficient._errors import optional_library
from QEfficient._padding import padding_check_and_fix
from QEfficient._target import PathLike
from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import CONFIG, tokenizer_files
from qiln.errors import CheckpointError
from qiln.wording import first_line

if TYPE_CHECKING:
    from qiln.models.spec import ModelSpec


def get_padding_shape_from_config(config: Any, batch_size: int, seq_len: int) -> list[int]:
    """The shape of one layer's keys, or values."""
    attention = next((each.attention for each in model_spec(config).layers if each.attention), None)
    if attention is None:
        raise CheckpointError("this model has no attention layers, so it has no KV cache to pad")
    return [batch_size, attention.kv_heads, seq_len, attention.head_dim]


def get_num_layers_from_config(config: Any) -> int:
    return len(model_spec(config).layers)


def model_spec(config: Any) -> "ModelSpec":
    from qiln.models import translate

    return translate(config if isinstance(config, Mapping) else config.to_dict()).spec


def load_hf_tokenizer(
    pretrained_model_name_or_path: PathLike,
    cache_dir: PathLike | None = None,
    hf_token: str | None = None,
    padding_side: str = "right",
) -> Any:
    """A transformers tokenizer that can pad. It runs no remote code."""
    name = pretrained_model_name_or_path
    tokenizer = find_hf_tokenizer(name, Hub(hf_token, cache_dir=cache_dir))
    if tokenizer is None:
        raise CheckpointError(f"{name} has no tokenizer; name a model that has one")
    tokenizer.padding_side = padding_side
    return tokenizer


def find_hf_tokenizer(name: PathLike, hub: Hub) -> Any:
    """None if the model has no tokenizer."""
    transformers, repository = optional_library("transformers"), open_repository(name, hub)
    files = tokenizer_files(repository.files)
    if not files:
        return None
    repository.fetch([*files, *({CONFIG} & repository.files)])
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            repository.folder, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"cannot load the tokenizer of {name}: {first_line(error)}"
        ) from error
    padding_check_and_fix(tokenizer)
    tokenizer.name_or_path = str(name)
    return tokenizer


def hf_download(
    repo_id: str,
    cache_dir: PathLike | None = None,
    hf_token: str | None = None,
    allow_patterns: str | Sequence[str] | None = None,
    ignore_patterns: str | Sequence[str] | None = None,
) -> str:
    """Returns the folder that holds the files."""

    def matches(name: str, patterns: str | Sequence[str]) -> bool:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return any(fnmatchcase(name, p + "*" if p.endswith("/") else p) for p in patterns)

    repository = open_repository(repo_id, Hub(hf_token, cache_dir=cache_dir))
    allowed = [name for name in sorted(repository.files) if matches(name, allow_patterns or "*")]
    repository.fetch([name for name in allowed if not matches(name, ignore_patterns or ())])
    return str(repository.folder)
