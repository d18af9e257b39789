"""The targets, by name. Each is a sub-package with a `TARGET` object."""

from importlib import import_module

from qiln.errors import OptionError
from qiln.options import CHOICES
from qiln.targets.base import Target


def get_target(name: str) -> Target:
    if name not in CHOICES["target"]:
        raise OptionError(f"unknown target {name!r}; choose from {', '.join(CHOICES['target'])}")
    target: Target = import_module(f"qiln.targets.{name}").TARGET
    return target
