"""The `qiln` command. Each command is a module of `commands`, imported only when it is chosen."""

import argparse
import atexit
import errno
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from qiln.cli.names import model_hint, spell_out_model, word_hint
from qiln.cli.streams import open_closed_streams, print_error, require_stdout
from qiln.errors import CheckpointError, OptionError, QilnError
from qiln.version import VERSION

COMMANDS = {
    "run": "Generate text for a prompt, or for a file of prompts.",
    "chat": "Talk with a model in the terminal.",
    "embed": "Turn a file of texts into vectors.",
    "classify": "Give each text of a file a label, and its confidence.",
    "tag": "Find the names and other entities in a file of texts.",
    "train": "Train a classifier's head or a LoRA adapter from a file of examples.",
    "transcribe": "Turn recordings into text or subtitles.",
    "serve": "Serve models to OpenAI's, Anthropic's and Ollama's clients.",
    "pull": "Download and compile a model, so that it is ready to serve.",
    "list": "List the models on this machine.",
    "ps": "List the models that a server has loaded.",
    "rm": "Remove what Qiln has downloaded and compiled for a model.",
    "export": "Write a checkpoint as ONNX.",
    "compile": "Compile a checkpoint or export into a package for one target.",
    "bench": "Measure how fast a model runs on this machine.",
    "check": "Measure what each weight format costs in accuracy.",
    "inspect": "Describe a checkpoint, export or package.",
    "cache": "List, remove or prune cached exports and packages.",
}
REFUSED = 2
INTERRUPTED = 130
PIPE_CLOSED = 141
_WRITE_ERRORS = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EFBIG: "raise the limit on a file's size",
    errno.EBADF: "send it to a file that is open for writing",
}
_NOT_A_FLAG = "\0"  # no real argument can hold it
_OBJECTS_PER_COLLECTION = 200_000  # imports make many objects, and next to no garbage


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message} (see `{self.prog} --help`)")


def build_parser(command: str) -> argparse.ArgumentParser:
    parser = _Parser(f"qiln {command}", description=COMMANDS[command], allow_abbrev=False)
    parser.add_argument("-q", "--quiet", action="store_true", help="show only warnings and errors")
    import_module(f"qiln.cli.commands.{command}").add_arguments(parser)
    if parser.usage is None:  # argparse's own would list every flag a second time
        names = [_usage_of(action) for action in parser._actions if not action.option_strings]
        parser.usage = " ".join(["%(prog)s", *names, "[options]"])
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command and its arguments. The result's `command` names the command."""
    command, *rest = argv
    if command not in COMMANDS:
        hint = word_hint(command, COMMANDS) or f"; choose from {', '.join(COMMANDS)}"
        raise OptionError(f"unknown command {command!r}{hint}")
    parser = build_parser(command)
    args, unknown = _parse_intermixed(parser, rest)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        known = [flag for action in parser._actions for flag in action.option_strings]
        hint = word_hint(flags[0], known) or f"; see `qiln {command} --help`"
        raise OptionError(f"unknown option {flags[0]}{hint}")
    if unknown:
        raise OptionError(f"unexpected argument {unknown[0]!r}; put quotes around text with spaces")
    args.command = command
    return args


def _parse_intermixed(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Lets flags stand between MODEL and PROMPT. argparse then mishandles `--`, so this does it."""
    end = words.index("--") if "--" in words else len(words)
    guarded = [_NOT_A_FLAG + word if word.startswith("-") else word for word in words[end + 1 :]]
    args, unknown = parser.parse_known_intermixed_args(words[:end] + guarded)
    for name, value in vars(args).items():
        if isinstance(value, str):
            setattr(args, name, value.removeprefix(_NOT_A_FLAG))
        elif isinstance(value, list):
            value[:] = (x.removeprefix(_NOT_A_FLAG) if isinstance(x, str) else x for x in value)
    return args, unknown


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        tune_process()
    return run_reporting_errors(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


def tune_process() -> None:
    """For a process that is ours alone. Call it before numpy is imported."""
    # Qiln never calls BLAS, whose threads take long to start and then spin on our cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # or the interpreter walks every object, several times, as it exits


def run_reporting_errors(command: Callable[[], int]) -> int:
    """Turns a refusal, Ctrl-C, a closed pipe or a full disk into an exit status."""
    open_closed_streams()
    try:
        status = command()
        require_stdout()
        sys.stdout.flush()
    except QilnError as error:
        print_error(str(error))
        return REFUSED
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return PIPE_CLOSED
    except OSError as error:
        if error.errno not in _WRITE_ERRORS:
            raise
        _abandon_stdout()
        print_error(f"cannot write the output: {error.strerror}; {_WRITE_ERRORS[error.errno]}")
        return REFUSED
    return status


def _abandon_stdout() -> None:
    """Python flushes it once more on the way out, and would complain again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        if len(argv) > 1:
            return _dispatch([argv[1], "--help"])
        print(_overview(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else REFUSED
    if argv[0] in ("-V", "--version"):
        print(f"qiln {VERSION}")
        return 0
    args = parse(argv)
    require_stdout(is_needed=args.command != "serve" and not getattr(args, "output", None))
    from qiln.progress import logger

    level = logger.level
    logger.setLevel("WARNING" if args.quiet else level)
    has_model = isinstance(getattr(args, "model", None), str)
    try:
        if has_model:
            spell_out_model(args)
        status: int = import_module(f"qiln.cli.commands.{args.command}").run(args)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{model_hint(args.model) if has_model else ''}") from None
    finally:
        logger.setLevel(level)
    return status


def _usage_of(action: argparse.Action) -> str:
    name = action.metavar or action.dest.upper()
    return {"?": f"[{name}]", "*": f"[{name} ...]"}.get(str(action.nargs), str(name))


def _overview() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: qiln COMMAND [options]\n\n"
        "Compile a Hugging Face model once, then run it fast.\n\n"
        f"commands:\n{commands}\n\n"
        'example:\n  qiln run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"\n\n'
        "`qiln COMMAND --help` lists a command's options, and `qiln --version` the release."
    )
