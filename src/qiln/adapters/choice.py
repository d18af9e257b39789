"""Which of the loaded adapters answers a prompt that does not name one."""

from collections.abc import Collection

from qiln.errors import OptionError
from qiln.wording import suggestion


def choose_adapter(loaded: Collection[str], wanted: str | None) -> str | None:
    """`wanted`, or else the only one. None is the base model."""
    if wanted is not None:
        if loaded and wanted not in loaded:  # with none loaded, it may be one in the package
            hint = suggestion(wanted, loaded)
            raise OptionError(f"--use-adapter {wanted} names no --adapter{hint}")
        return wanted
    if len(loaded) > 1:
        raise OptionError(f"choose one of {', '.join(loaded)} with --use-adapter NAME")
    return next(iter(loaded), None)
