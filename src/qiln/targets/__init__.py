"""The targets, by name. Each is a sub-package with a `TARGET` object."""

from importlib import import_module

from qiln.errors import OptionError
from qiln.targets.base import Target

TARGET_NAMES = ("cpu", "onnxruntime", "torch", "qaic")


def get_target(name: str) -> Target:
    if name not in TARGET_NAMES:
        raise OptionError(f"unknown target {name!r}; choose from {', '.join(TARGET_NAMES)}")
    target: Target = import_module(f"qiln.targets.{name}").TARGET
    return target
