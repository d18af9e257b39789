"""What `run` and `chat` share: the flags that shape a reply, and how it is shown."""

import io
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from qiln.cli.flags import given
from qiln.engine.results import Result
from qiln.engine.sampling import SAMPLING_NAMES, Sampling
from qiln.errors import OptionError
from qiln.wording import suggestion


def add_reply_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the reply").add_argument
    add("--system", type=utf8, metavar="TEXT", help="a system message to put first")
    add("--use-adapter", metavar="NAME", help="which --adapter answers (default: the only one)")
    add("--max-tokens", type=int, metavar="N", help="default: until the model stops, or is full")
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
    add("--json-schema", type=utf8, metavar="JSON", help="make the reply fit this schema")
    add("--regex", type=utf8, help="make the reply match this regular expression")


def sampling_from(args: Namespace) -> Sampling:
    settings: dict[str, Any] = given(args, *SAMPLING_NAMES)
    if args.logit_bias:
        settings["logit_bias"] = dict(args.logit_bias)
    return Sampling(**settings)


def chosen_adapter(args: Namespace) -> str | None:
    """The adapter for prompts that cannot name their own."""
    names = [name for name, _ in args.adapter or ()]
    if args.use_adapter is not None:
        if names and args.use_adapter not in names:  # with none, it may be one in the package
            hint = suggestion(args.use_adapter, names)
            raise OptionError(f"--use-adapter {args.use_adapter} names no --adapter{hint}")
        return str(args.use_adapter)
    if len(names) > 1:
        raise OptionError(f"choose one of {', '.join(names)} with --use-adapter NAME")
    return names[0] if names else None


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
