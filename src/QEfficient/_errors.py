"""Refusals that are also the built-in types which QEfficient's users catch."""

from importlib import import_module
from typing import Any

from qiln.errors import OptionError, QilnError, RequestError, UnsupportedError
from qiln.wording import install_command


class UsageError(QilnError, TypeError):
    """An argument is missing or of the wrong kind, or a call has come too early."""


class UnknownKeywordError(OptionError, TypeError):
    """A keyword, or its value, is not one that the call has."""


class EmptyRequestError(RequestError, AssertionError):
    """There is no prompt, or no token is asked for."""


class MissingFileError(QilnError, FileNotFoundError):
    """A file or package that the caller named is not there."""


class AdapterMappingError(QilnError, RuntimeError):
    """The adapters do not pair up with the prompts."""


class NotOfferedError(UnsupportedError, NotImplementedError):
    """A feature that this class or target does not have."""


class NoClassError(UnsupportedError, KeyError):
    """No class that generates text takes this model."""

    __str__ = Exception.__str__  # a KeyError would quote it


class NoConstructorError(QilnError, OSError):
    """The class only loads others."""


class ProcessorOutputError(RequestError, RuntimeError):
    """A processor's arrays are missing, or do not fit the model or each other."""


class DatasetConfigError(QilnError, RuntimeError):
    """A custom data set's config is missing, or names no function."""


class NeedsAcceleratorError(UnsupportedError, AssertionError):
    """What was asked for cannot be done on the CPU."""


class MissingLibraryError(QilnError, ImportError):
    """An optional library is not installed."""


def optional_library(name: str, extra: str = "torch") -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise MissingLibraryError(
            f"this call needs {name} ({error}); run: {install_command(extra)}"
        ) from error
