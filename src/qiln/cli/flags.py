"""The flags that several commands share. Each has the name of its Python keyword."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING, Any

from qiln.errors import OptionError
from qiln.options import CHOICES, DEFAULT_IMAGE_PIXELS, OPTION_NAMES
from qiln.units import parse_duration, parse_size

if TYPE_CHECKING:
    from qiln.llm import LLM

HUB_NAMES = ("token", "revision", "cache_dir", "offline")
ANY_MODEL = "a hub id (OWNER/NAME:Q4_K_M for GGUF), or a checkpoint, .gguf file, export or package"
_ENGINE_NAMES = (
    "prefix_cache",
    "prefix_cache_dir",
    "prefix_cache_size",
    "chat_template",
    "speculate",
    "draft_tokens",
)


def add_model_flags(parser: ArgumentParser, *, several: bool = False) -> None:
    """MODEL, and everything that `LLM` takes."""
    parser.add_argument("model", metavar="MODEL", nargs="*" if several else None, help=ANY_MODEL)
    add_option_flags(parser)
    group = parser.add_argument_group("engine")
    group.add_argument(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        default=None,
        help="do not reuse the KV of prompts that begin alike",
    )
    group.add_argument(
        "--prefix-cache-dir", metavar="FOLDER", help="keep that KV on disk, for later runs"
    )
    group.add_argument(
        "--prefix-cache-size", type=size, metavar="SIZE", help="that folder's limit (8GiB)"
    )
    group.add_argument(
        "--chat-template", metavar="FILE|TEXT", help="a Jinja template in place of the model's own"
    )
    group.add_argument(
        "--speculate",
        metavar="lookup|MODEL|off",
        help="guess tokens ahead, from the prompt or with a draft model or head; the output is "
        "unchanged (default: with the model's own draft head, if it has one)",
    )
    group.add_argument("--draft-tokens", type=int, metavar="N", help="the longest such guess")
    add_checkpoint_flags(parser, "load a PEFT LoRA adapter from a folder or hub id")


def add_checkpoint_flags(parser: ArgumentParser, adapter_help: str | None) -> None:
    add = parser.add_argument_group("checkpoint").add_argument
    if adapter_help:
        add(
            "--adapter",
            action="append",
            type=_assignment,
            metavar="NAME=PATH",
            help=f"{adapter_help}; repeat it for more",
        )
        add(
            "--config-override",
            action="append",
            type=_setting,
            metavar="KEY=VALUE",
            help="change a setting of config.json, as in num_hidden_layers=2; repeat it for more",
        )
    add("--revision", metavar="REF", help="a branch, tag or commit on the hub (default: main)")
    add("--token", help="a hub access token (default: HF_TOKEN, or the saved login)")
    add("--cache-dir", metavar="FOLDER", help="for downloads (default: the Hugging Face cache)")
    add("--offline", action="store_true", default=None, help="never use the network")


def add_option_flags(parser: ArgumentParser, *, emit_only: bool = False) -> None:
    add = parser.add_argument_group(
        "compiling and running", "A target chooses what is left out, and refuses what it lacks."
    ).add_argument
    add("--target", choices=CHOICES["target"], help="what runs the model (default: cpu)")
    add(
        "--weights",
        choices=CHOICES["weights"],
        help="the weights' format (on cpu: q6; q8 for encoders; a quantised checkpoint's own)",
    )
    add("--calibration", metavar="FILE", help="q8 to q4: text to calibrate on (default: built in)")
    add(
        "--kv",
        choices=CHOICES["kv"],
        help="the KV cache's format (on cpu: q8 if it suits the model, else float16)",
    )
    add(
        "--ctx-len",
        type=int,
        metavar="N",
        help="the most tokens in a prompt and its answer (default on cpu: the model's, if it fits)",
    )
    add("--max-batch", type=int, metavar="N", help="the most sequences that run together")
    add("--prefill-chunk", type=int, metavar="N", help="the most prompt tokens in one step")
    add(
        "--max-image-pixels",
        type=int,
        metavar="N",
        help=f"a larger picture is scaled down to this (default: {DEFAULT_IMAGE_PIXELS})",
    )
    add("--threads", type=int, metavar="N", help="default: the physical cores that are allowed")
    add("--devices", type=_numbers, metavar="0,1", help="slice the model over NUMA nodes or cards")

    add = parser.add_argument_group("for some targets").add_argument
    add("--kv-memory", type=size, metavar="SIZE", help="cpu: the KV cache's budget, as in 2GB")
    add(
        "--continuous-batching",
        action=BooleanOptionalAction,
        help="fixed shapes: refill each row of the batch as soon as it finishes",
    )
    add("--providers", type=_names, metavar="A,B", help="onnxruntime: the execution providers")
    add("--torch-device", metavar="DEVICE", help="torch: cpu, cuda or cuda:N")
    add("--cores", type=int, metavar="N", help="qaic: the cores to use on each card")
    add(
        "--mos", type=int, metavar="N", help="qaic: the effort to save on-chip memory, 1 to --cores"
    )
    add("--depth-first", action="store_true", default=None, help="qaic: compile depth first")
    add("--draft-lengths", type=_numbers, metavar="0,3", help="qaic: score this many drafts a step")
    add("--sdk-version", metavar="VERSION", help="qaic: refuse to compile with any other SDK")
    add(
        "--compiler-option",
        "--compiler-options",
        dest="compiler_options",
        action="append",
        type=_compiler_option,
        metavar="NAME[=VALUE]",
        help="qaic: pass an option to the vendor's compiler; repeat it for more",
    )
    if emit_only:
        add(
            "--emit-only",
            action="store_true",
            default=None,
            help="qaic: write the compiler's input files and command, and stop; needs no SDK",
        )


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def checkpoint_arguments(args: Namespace) -> dict[str, Any]:
    arguments = given(args, *HUB_NAMES)
    for flag, keyword in (("adapter", "adapters"), ("config_override", "config_overrides")):
        for name, value in getattr(args, flag, None) or ():
            if name in arguments.setdefault(keyword, {}):
                raise OptionError(f"--{flag.replace('_', '-')} names {name!r} twice")
            arguments[keyword][name] = value
    return arguments


def llm_arguments(args: Namespace) -> dict[str, Any]:
    """The keywords for `LLM`, `model` included. They can be pickled."""
    return {**given(args, "model", *OPTION_NAMES, *_ENGINE_NAMES), **checkpoint_arguments(args)}


def put_base_in_place(args: Namespace) -> None:
    """Where MODEL is an adapter, rewrites the arguments to name its base model and load it."""
    from qiln.checkpoint.hub import Hub
    from qiln.pipeline.adapter_as_model import adapter_and_base
    from qiln.progress import notice

    if found := adapter_and_base(args.model, Hub(**given(args, *HUB_NAMES))):
        name = os.path.basename(os.path.abspath(args.model))
        source, args.model, args.revision = found
        args.adapter = [(name, source), *(args.adapter or ())]
        args.use_adapter = args.use_adapter or name
        notice(f"{name} is an adapter for {args.model}")


def open_llm(args: Namespace, **overrides: Any) -> "LLM":
    from qiln.llm import LLM

    return LLM(**{**llm_arguments(args), **overrides})


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise ArgumentTypeError(f"write a name, = and a value, not {text!r}")
    return name, value


def _setting(text: str) -> tuple[str, Any]:
    name, value = _assignment(text)
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def _compiler_option(text: str) -> tuple[str, str | bool]:
    return _assignment(text) if "=" in text else (text, True)


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.strip("[]").replace(",", " ").split())


def _numbers(text: str) -> tuple[int, ...]:
    if not all(name.isdecimal() for name in _names(text)):
        raise ArgumentTypeError(f"write numbers with commas, such as 0,1, not {text!r}")
    return tuple(map(int, _names(text)))


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
