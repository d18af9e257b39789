"""What the operator chooses about a server."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qiln.chat.syntaxes import NAMES
from qiln.errors import OptionError

_HOST = re.compile(r"\*|[\w.-]+")
_KEY_NAME = re.compile(r"[\w.@-]{1,64}")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")


@dataclass(frozen=True)
class ServerSettings:
    served_model_name: str | None = None  # None: the model's own name
    api_key: str | None = field(default=None, repr=False)
    adapter_dir: Path | None = None  # None: adapters cannot be loaded or unloaded over HTTP
    max_body_bytes: int = 2 * 1024 * 1024
    max_queue: int = 256  # sequences that may wait, beyond one full batch
    stall_seconds: float = 120.0  # a step that lasts longer means that the engine is stuck
    drain_seconds: float = 30.0
    log_prompts: bool = False
    client_timeout_seconds: float = 15.0  # to send, or to read, each MiB
    max_stored_bytes: int = 64 * 1024 * 1024  # of responses, for previous_response_id
    allowed_origins: Sequence[str] = ()  # web pages that may call the server
    recommended_sampling: bool = True  # the checkpoint's, for the fields that a request leaves out
    chat_format: str | None = None  # None: as each chat template shows
    page: bool = True  # the one at /, for trying the models in a browser
    allowed_hosts: Sequence[str] = ()  # names that it answers to, beside its own; * is any
    max_picture_bytes: int = 32 * 1024 * 1024  # of a body's base64, beyond max_body_bytes
    max_audio_bytes: int = 512 * 1024 * 1024  # of an upload, which goes to a temporary file
    max_audio_seconds: float = 3 * 3600.0  # of a recording, once it is decoded
    api_keys: Mapping[str, str] = field(default_factory=dict, repr=False)  # by their names
    # For models on demand.
    keep_alive: float = 600.0  # seconds for which an idle model stays; inf is for ever
    max_memory: int | None = None  # for all models together; None: most of the machine's
    allow_pull: bool = False  # clients may download models from the hub

    @property
    def keys(self) -> dict[str, str]:
        """All that are valid, by name. That of `api_key` is empty."""
        return {**({} if self.api_key is None else {"": self.api_key}), **self.api_keys}

    def __post_init__(self) -> None:
        self._check_keys()
        if self.served_model_name == "":
            raise OptionError("served_model_name is empty; give a name, or leave it out")
        if self.adapter_dir is not None and not Path(self.adapter_dir).is_dir():
            raise OptionError(f"adapter_dir must be a folder, and {self.adapter_dir} is not one")
        if self.chat_format not in (None, *NAMES):
            raise OptionError(f"chat_format is one of {', '.join(NAMES)}, not {self.chat_format!r}")
        for name in ("allowed_origins", "allowed_hosts"):
            if isinstance(one := getattr(self, name), str):
                object.__setattr__(self, name, (one,))
        for host in self.allowed_hosts:
            if not _HOST.fullmatch(host):
                raise OptionError(
                    f"an allowed host is * or like llm.example.com, with no port, not {host!r}"
                )
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise OptionError(
                    f"an allowed origin is * or like https://example.com:8080, not {origin!r}"
                )
        if not self.keep_alive >= 0:
            raise OptionError(f"keep_alive must be 0 or more, not {self.keep_alive}")
        if self.max_memory is not None and not self.max_memory > 0:
            raise OptionError(f"max_memory must be more than 0, not {self.max_memory}")
        for name in (
            "max_body_bytes",
            "stall_seconds",
            "client_timeout_seconds",
            "max_audio_bytes",
            "max_audio_seconds",
        ):
            if not getattr(self, name) > 0:
                raise OptionError(f"{name} must be more than 0, not {getattr(self, name)}")
        for name in ("max_queue", "drain_seconds", "max_stored_bytes", "max_picture_bytes"):
            if not 0 <= getattr(self, name) < float("inf"):
                raise OptionError(f"{name} must be 0 or more, not {getattr(self, name)}")

    def _check_keys(self) -> None:
        if not isinstance(self.api_keys, Mapping):
            raise OptionError("api_keys maps names to keys, as in {'alice': 'KEY'}")
        if not all(isinstance(name, str) and _KEY_NAME.fullmatch(name) for name in self.api_keys):
            raise OptionError("a name in api_keys must be 1 to 64 letters, digits or any of _.@-")
        named: dict[str, str] = {}
        for name, key in self.keys.items():
            label = f"api_keys.{name}" if name else "api_key"
            if not isinstance(key, str) or key.split() != [key]:
                raise OptionError(
                    f"{label} is empty or holds white space; give a key, or leave it out"
                )
            if named.setdefault(key, label) != label:
                raise OptionError(f"{named[key]} and {label} are the same key; give each its own")
