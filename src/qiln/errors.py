"""Every refusal is one of these. A message names the cause and the fix, in one or two lines."""


class QilnError(Exception):
    """The base of every error that Qiln raises on purpose."""


class OptionError(QilnError, ValueError):
    """An option is unknown, out of range, or one that the target cannot honour."""


class UnsuitedOption(OptionError):
    """An option that is sound, but not for this model, which can take `instead` in its place."""

    def __init__(self, message: str, option: str = "", instead: object = None) -> None:
        super().__init__(message)
        self.option, self.instead = option, instead


class RequestError(QilnError, ValueError):
    """A prompt, conversation or sampling setting cannot be served."""


class CheckpointError(QilnError):
    """A model cannot be found, fetched or read."""


class UnsupportedError(QilnError):
    """The input is sound, but needs something that Qiln lacks."""


class AdapterError(QilnError, ValueError):
    """A LoRA adapter is unknown, damaged, or does not fit the model."""


class PackageError(QilnError):
    """An export or package is damaged, incomplete, or from a newer release."""


class StorageError(QilnError):
    """A file or folder cannot be written: a full disk, no permission, or somebody else's files."""


class CapacityError(QilnError):
    """The work needs more memory, or a longer queue, than there is."""


class TargetError(QilnError):
    """A target's library, compiler or device is missing or has failed."""


class EngineError(QilnError):
    """The engine is closed, has failed, or belongs to another process."""
