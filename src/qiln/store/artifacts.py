"""An export and a package, as their manifests describe them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qiln.info import ModelInfo
from qiln.options import Options
from qiln.record import Record


@dataclass(frozen=True, eq=False, repr=False)
class Export(Record):
    folder: Path
    onnx: Path
    key: str  # covers everything that the export was made from
    info: ModelInfo
    # The sampling settings of generation_config.json. None: they were not recorded.
    generation_config: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Package(Record):
    folder: Path
    key: str
    info: ModelInfo
    options: Options  # as the target resolved them at compile time
    details: Mapping[str, Any]  # what the target's `compile` returned
    generation_config: Mapping[str, Any] | None = None  # its export's

    @property
    def defaults(self) -> Mapping[str, Any]:
        """What compiling found for run options, whether or not they were left to it."""
        defaults = self.details.get("defaults")
        return defaults if isinstance(defaults, dict) else {}

    @property
    def asked(self) -> Options:
        """Without those that compiling chose."""
        chosen = self.details.get("chosen")
        names = chosen if isinstance(chosen, dict) else {}
        return Options(**{k: v for k, v in self.options.chosen().items() if k not in names})
