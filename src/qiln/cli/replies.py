"""What `run` and `chat` share: the flags that shape a reply, and how it is shown."""

import io
import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from qiln.adapters.choice import choose_adapter
from qiln.chat.conversation import EFFORTS
from qiln.chat.syntaxes import NAMES
from qiln.cli.flags import given
from qiln.cli.terminal import print_text
from qiln.engine.results import Piece, Result
from qiln.engine.sampling.settings import SAMPLING_NAMES, Sampling
from qiln.errors import OptionError, RequestError

if TYPE_CHECKING:
    from qiln.llm import LLM


def add_reply_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the reply").add_argument
    add("--system", type=utf8, metavar="TEXT", help="a system message to put first")
    add("--use-adapter", metavar="NAME", help="which --adapter answers (default: the only one)")
    add("--max-tokens", type=int, metavar="N", help="the most in a reply (default: 8192)")
    add("--min-tokens", type=int, metavar="N", help="do not stop before this many")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="leave out tokens under P times the likeliest")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", type=utf8, metavar="TEXT", help="end before it; repeatable")
    add("--stop-token-ids", type=_token_ids, metavar="1,2", help="end before any of these tokens")
    add("--ignore-eos", action="store_true", default=None, help="go past the model's stop token")
    add("--repetition-penalty", type=float, metavar="X", help="default: 1, which is off")
    add("--presence-penalty", type=float, metavar="X", help="for each token already in the reply")
    add("--frequency-penalty", type=float, metavar="X", help="for each time that it is there")
    add("--logit-bias", action="append", type=_bias, metavar="ID=X", help="repeatable; -inf bans")
    add("--json-schema", type=utf8, metavar="JSON", help="a schema for the reply, or its file")
    add("--regex", type=utf8, help="make the reply match this regular expression")
    add(
        "--choice",
        dest="choices",
        action="append",
        type=utf8,
        metavar="TEXT",
        help="make the reply one of these texts; repeatable",
    )
    add("--reasoning-budget", type=int, metavar="N", help="the most tokens of thinking")


def add_conversation_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the chat template and the model's defaults").add_argument
    add_template_flags(add)
    add_format_flag(add)
    add(
        "--recommended-sampling",
        action="store_true",
        help="take the sampling that is not given here from the model's generation_config.json",
    )


def add_template_flags(add: Callable[..., object]) -> None:
    add("--reasoning-effort", choices=EFFORTS, help="none switches thinking off")
    add("--template-kwargs", type=_json_object, metavar="JSON", help="the template's variables")


def add_format_flag(add: Callable[..., object]) -> None:
    add(
        "--chat-format",
        choices=sorted(NAMES),
        metavar="NAME",
        help="the syntax of calls and reasoning (default: as the chat template shows): %(choices)s",
    )


def add_image_flag(add: Callable[..., object], purpose: str) -> None:
    add("--image", action="append", metavar="FILE", help=f"a picture {purpose}; repeatable")


def read_pictures(paths: Iterable[str] | None) -> list[bytes]:
    """Call it before the model loads, so that a bad file costs no wait.

    A conversation keeps the bytes, so it goes on if the file is moved or changed.
    """
    pictures = []
    for path in paths or ():
        from qiln.media.pictures import open_picture, read_picture

        name, data = read_picture(path)
        try:
            open_picture(data)
        except RequestError as error:
            raise RequestError(str(error).replace("the picture", name, 1)) from None
        pictures.append(data)
    return pictures


def read_schema_file(args: Namespace) -> None:
    """Where --json-schema names a file, puts the schema in its place."""
    text, where = args.json_schema, "--json-schema"
    if text is None:
        return
    if not text.lstrip().startswith("{") and text.strip() not in ("true", "false"):
        from qiln.batch.prompts import open_lines

        where = text.removeprefix("@")
        args.json_schema = open_lines(where, None).whole()
    try:
        json.loads(args.json_schema)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{where} is not valid JSON: {error}") from None


def sampling_from(args: Namespace, llm: "LLM | None" = None) -> Sampling:
    """Call it without `llm` first, so that a bad flag costs no wait."""
    settings: dict[str, Any] = given(args, *SAMPLING_NAMES)
    if llm is not None and args.recommended_sampling and args.temperature != 0:
        settings = {**llm.recommended_settings, **settings}
    if args.logit_bias:
        settings["logit_bias"] = dict(args.logit_bias)
    sampling = Sampling(**settings)
    if sampling.is_structured:
        from qiln.engine.sampling.grammar import require_llguidance

        require_llguidance()
    return sampling


def chat_options(args: Namespace) -> dict[str, Any]:
    """The fields of `Chat` that the flags set."""
    options = given(args, "reasoning_effort", "template_kwargs")
    return options if args.chat_format is None else {**options, "format": args.chat_format}


def show_reply(pieces: Iterable[Piece], said: list[str] | None = None) -> Result | None:
    """Prints the answer as it comes, and adds it to `said`. Reasoning goes to standard error."""
    result, thinking = None, False
    for piece in pieces:
        for kind, text, _ in piece.parts:
            if sys.stderr and (kind == "reasoning" or thinking):
                thinking = kind == "reasoning"
                print_text(text if thinking else "\n\n", sys.stderr, dim=thinking)
            if kind == "content":
                if said is not None:  # first, so that Ctrl-C loses nothing that was shown
                    said.append(text)
                print_text(text, sys.stdout)
        result = piece.result
    if thinking:
        print(file=sys.stderr)
    return result


def chosen_adapter(args: Namespace) -> str | None:
    return choose_adapter([name for name, _ in args.adapter or ()], args.use_adapter)


def figures(result: Result) -> str:
    timings = result.timings
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    cut = "; cut off by the length limit" if result.finish_reason == "length" else ""
    return (
        f"prompt {result.prompt_tokens} tokens{cached}, first token {timings.first_token:.2f} s; "
        f"reply {len(result.token_ids)} tokens at {timings.decode_rate:.1f} tokens/s{cut}"
    )


def write_utf8() -> None:
    """Makes standard output UTF-8 whatever the locale, since a model can say anything."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def utf8(argument: str) -> str:
    """Under an ASCII locale, Python hands over an argument's other bytes as surrogates."""
    try:
        return argument.encode("utf-8", "surrogateescape").decode()
    except UnicodeError:
        raise ArgumentTypeError("the text is not UTF-8") from None


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(utf8(text)), dict):
            return value
    raise ArgumentTypeError(
        f'write a JSON object, as in {{"enable_thinking": false}}, not {text!r}'
    )


def _token_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"write token ids with commas, as in 1,2, not {text!r}") from None


def _bias(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise ArgumentTypeError(f"write a token id, = and a number, not {text!r}") from None
