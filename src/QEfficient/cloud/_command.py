"""The flags of the commands, and what running one as a program involves."""

import argparse
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from QEfficient._target import refuse_never_offered
from qiln.cli import run_reporting_errors, tune_process
from qiln.errors import OptionError
from qiln.options import CHOICES
from qiln.wording import suggestion


def device_group(text: str) -> list[int]:
    if not re.fullmatch(r"\s*\[?\s*[0-9]+(\s*,\s*[0-9]+)*\s*,?\s*\]?\s*", text):
        raise argparse.ArgumentTypeError(f"write it as [0,1], 0,1 or 0, not {text!r}")
    return [int(number) for number in re.findall(r"[0-9]+", text)]


def prompts(text: str) -> list[str]:
    return text.split("|")


_SWITCH = {"action": "store_true"}
FLAGS: dict[str, dict[str, Any]] = {
    "model_name": {"required": True, "help": "a Hugging Face model, such as gpt2"},
    "onnx_path": {"required": True, "help": "the exported ONNX file"},
    "qpc_path": {"required": True, "help": "the compiled package's folder"},
    "num_cores": {"required": True, "type": int, "help": "cores of a card; threads on a CPU"},
    "device_group": {"type": device_group, "help": "device ids, as [0,1]; several slice the model"},
    "prompt": {"type": prompts, "help": "the prompt; separate several with |"},
    "prompts_txt_file_path": {"help": "a file with one prompt a line; it wins over --prompt"},
    "image_path": {"help": "a picture's file; each prompt is a question about it"},
    "image_url": {"help": "a picture's http or https address; it wins over --image_path"},
    "img_size": {"type": int, "help": "the picture is read at about this many pixels a side"},
    "generation_len": {"type": int, "help": "the most new tokens (default: fill the context)"},
    "batch_size": {"type": int, "default": 1, "help": "prompts that run together (default 1)"},
    "full_batch_size": {"type": int, "help": "turns on continuous batching, with this many slots"},
    "prompt_len": {"type": int, "default": 32, "help": "tokens per prefill chunk (default 32)"},
    "ctx_len": {"type": int, "default": 128, "help": "prompt plus completion (default 128)"},
    "mxfp6": {**_SWITCH, "help": "store the weights as MXFP6"},
    "mxint8": {**_SWITCH, "help": "store the KV cache as MXINT8"},
    "custom_io_file_path": {"help": "a custom-IO file, which sets the KV precision"},
    "mos": {"type": int, "default": -1, "help": "card only: effort to cut on-chip memory"},
    "aic_enable_depth_first": {**_SWITCH, "help": "card only: depth-first scheduling"},
    "local_model_dir": {"help": "a checkpoint folder, used in place of --model_name"},
    "cache_dir": {"help": "where Hugging Face downloads go"},
    "hf_token": {"help": "a Hugging Face token, for a gated model"},
    "verbose": {**_SWITCH, "help": "say more about each stage"},
    "target": {"choices": CHOICES["target"], "help": "default: QILN_TARGET, else qaic or cpu"},
}
_ALIASES = {"mxfp6": "--mxfp6_matmul", "mxint8": "--mxint8_kv_cache", "verbose": "-v"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see --help")


class Command:
    def __init__(
        self,
        name: str,
        main: Callable[..., object],
        flags: str | Mapping[str, Any],
        passes_on_unknown: bool = False,
    ) -> None:
        self._main, self._passes_on_unknown = main, passes_on_unknown
        if isinstance(flags, str):  # the names of those that the commands share
            flags = {name: FLAGS[name] for name in (*flags.split(), "target")}
        self._names = list(flags)
        summary = (main.__doc__ or "").partition("\n")[0]
        self._parser = _Parser(
            f"python -m QEfficient.cloud.{name}", description=summary, allow_abbrev=False
        )
        for flag in self._names:
            spellings = filter(None, (f"--{flag}", _ALIASES.get(flag)))
            both = (s for each in spellings for s in (each, each.replace("_", "-")))
            self._parser.add_argument(*dict.fromkeys(both), dest=flag, **flags[flag])

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        # zsh users are told to quote this flag together with its value.
        words = [re.sub(r"^(--device[_-]group)\s+", r"\1=", word) for word in argv]
        known, unknown = self._parser.parse_known_args(words)
        extra = _compiler_flags(unknown)
        refuse_never_offered(extra)
        for name in extra:
            hint = suggestion(f"--{name}", [f"--{flag}" for flag in self._names], cutoff=0.85)
            if hint or not self._passes_on_unknown:
                raise OptionError(f"unknown flag --{name}{hint or '; see --help'}")
        return {**vars(known), **extra}

    def run(self, argv: Sequence[str] | None = None) -> int:
        def dispatch() -> int:
            self._main(**self.parse(sys.argv[1:] if argv is None else argv))
            return 0

        if argv is None:
            tune_process()
        return run_reporting_errors(dispatch)


def _compiler_flags(words: Sequence[str]) -> dict[str, str | bool]:
    """Reads `--a-b value`, `--a_b=value` and a bare `--a_b`."""
    flags: dict[str, str | bool] = {}
    awaiting = None
    for word in words:
        if found := re.fullmatch(r"--?([A-Za-z][\w-]*)(?:=(.*))?", word, re.DOTALL):
            name = found[1].replace("-", "_")
            flags[name] = True if found[2] is None else found[2]
            awaiting = name if found[2] is None else None
        elif awaiting:
            flags[awaiting], awaiting = word, None
        else:
            raise OptionError(f"unexpected argument {word!r}; put quotes around text with spaces")
    return flags
