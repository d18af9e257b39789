"""How to reach the hub, and where its downloads go."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from qiln.record import Record


@dataclass(frozen=True, eq=False, repr=False)
class Hub(Record):
    token: str | None = field(default=None, repr=False)  # else HF_TOKEN, or the saved login
    revision: str | None = None  # a branch, tag or commit
    cache_dir: str | os.PathLike[str] | None = None  # where downloads go
    offline: bool | None = None  # None follows HF_HUB_OFFLINE

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> "Hub":
        return cls(*(keywords.get(each.name) for each in fields(cls)))

    def is_offline(self) -> bool:
        setting = os.environ.get("HF_HUB_OFFLINE", "").lower()
        return bool(self.offline) or setting in ("1", "on", "yes", "true")

    def downloads(self) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = (
            self.cache_dir
            or os.environ.get("HF_HUB_CACHE")
            or os.environ.get("HUGGINGFACE_HUB_CACHE")
            or os.path.join(os.environ.get("HF_HOME") or f"{caches}/huggingface", "hub")
        )
        return Path(os.path.expandvars(folder)).expanduser()
