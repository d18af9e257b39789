"""Prompts, from an argument or a file."""

from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path

from QEfficient._errors import MissingFileError
from QEfficient._target import PathLike
from QEfficient.utils.logging_utils import logger
from qiln.checkpoint.files import read_text
from qiln.errors import RequestError

Prompts = str | Iterable[str]


def list_prompts(prompt: Prompts | None) -> list[str]:
    if prompt is None:
        raise RequestError("there is no prompt; give --prompt or --prompts_txt_file_path")
    return (
        list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, str) else [prompt]
    )


def get_input_prompts(prompt: Prompts | None, prompts_txt_file_path: PathLike | None) -> list[str]:
    if prompts_txt_file_path is None:
        return list_prompts(prompt)
    if prompt is not None:
        logger.warning("Both a prompt and a prompts file were given; the file is used.")
    return read_prompts_txt_file(prompts_txt_file_path)


def read_prompts_txt_file(prompts_txt_file_path: PathLike) -> list[str]:
    """One prompt a line, stripped. Blank lines are not prompts."""
    path = Path(prompts_txt_file_path)
    if not path.exists():
        raise MissingFileError(f"there is no prompts file {path}; check the path")
    return [prompt for line in read_text(path).split("\n") if (prompt := line.strip())]


def fix_prompts(prompt: Prompts, batch_size: int, full_batch_size: int | None = None) -> list[str]:
    """Repeats prompts until the last batch is full; with continuous batching, the first."""
    prompts = list_prompts(prompt)
    wanted = full_batch_size or -(-len(prompts) // batch_size) * batch_size
    return list(islice(cycle(prompts), max(wanted, len(prompts))))
