"""`python -m QEfficient.cloud.finetune`"""

import argparse
import sys
from dataclasses import fields
from typing import Any

from QEfficient._errors import optional_library
from QEfficient._finetune.settings import Settings, read_settings
from QEfficient.cloud._command import Command


def main(**kwargs: Any) -> dict[str, Any]:
    """Train a LoRA adapter with PEFT, on the CPU or CUDA.

    It takes the command's flags, LoRA's settings, and those of the data set.
    """
    settings = read_settings(kwargs)
    optional_library("peft")
    from QEfficient._finetune.training import finetune

    return finetune(*settings)


def _truth(text: str) -> bool:
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    if text.lower() not in words:
        raise argparse.ArgumentTypeError(f"write true or false, not {text!r}")
    return words[text.lower()]


def _flag(name: str, default: Any) -> dict[str, Any]:
    described = {"help": f"default: {default}"}
    if isinstance(default, bool):
        return {**described, "type": _truth, "nargs": "?", "const": True}
    kind = int if name == "context_length" else str if default is None else type(default)
    return {**described, "type": kind}


_FLAGS = {field.name: _flag(field.name, field.default) for field in fields(Settings)}
COMMAND = Command("finetune", main, _FLAGS)

if __name__ == "__main__":
    sys.exit(COMMAND.run())
