"""Prompts, from an argument or a file."""

from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path

from QEfficient._errors import EmptyRequestError, MissingFileError
from QEfficient._logging import logger
from QEfficient._target import PathLike
from qiln.batch.lines import Lines
from qiln.errors import RequestError

Prompts = str | Iterable[str]


def list_prompts(prompt: Prompts | None) -> list[str]:
    if prompt is None:
        raise EmptyRequestError("there is no prompt; give --prompt or --prompts_txt_file_path")
    return (
        list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, str) else [prompt]
    )


def get_input_prompts(prompt: Prompts | None, prompts_txt_file_path: PathLike | None) -> list[str]:
    if prompts_txt_file_path is None:
        return list_prompts(prompt)
    if prompt is not None:
        logger.warning("Both a prompt and a prompts file were given; the file is used.")
    prompts = read_prompts_txt_file(prompts_txt_file_path)
    if not prompts:
        raise EmptyRequestError(f"{prompts_txt_file_path} holds no prompt; write one on each line")
    return prompts


def read_prompts_txt_file(prompts_txt_file_path: PathLike) -> list[str]:
    """One prompt a line, stripped. Blank lines are not prompts."""
    path = Path(prompts_txt_file_path)
    if not path.exists():
        raise MissingFileError(f"there is no prompts file {path}; check the path")
    try:
        with path.open("rb") as stream:
            lines = list(Lines(stream, str(path)))
        for number, text in lines:
            if isinstance(text, RequestError):
                raise RequestError(f"{path}, line {number}: {text}")
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from error
    except RequestError as error:
        # These commands have no --encoding flag to advise.
        raise RequestError(str(error).partition(", or name its encoding")[0]) from None
    return [str(text) for _, text in lines]


def fix_prompts(prompt: Prompts, batch_size: int, full_batch_size: int | None = None) -> list[str]:
    """Repeats prompts until the last batch is full; with continuous batching, the first."""
    prompts = list_prompts(prompt)
    wanted = full_batch_size or -(-len(prompts) // batch_size) * batch_size
    return list(islice(cycle(prompts), max(wanted, len(prompts))))
