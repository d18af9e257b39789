"""How each family arranges a picture: as its processor in transformers does, within a budget."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from qiln.errors import PackageError
from qiln.info import PictureInfo
from qiln.media.tiles import Piece

if TYPE_CHECKING:
    from PIL.Image import Image


class Family(Protocol):
    """A module of this folder."""

    MARKER: str  # what a chat template writes for a picture, and `arrange` replaces
    IN_TEXT: str  # the marker with whatever the template puts around it
    Settings: type

    def arrange(self, picture: "Image", settings: Any, most_pixels: int) -> Sequence[Piece]:
        """The picture is resized to at most `most_pixels`, or else to the least that will do."""


def family_of(info: PictureInfo) -> tuple[Family, Any]:
    """The family, and its settings for this model."""
    try:
        if not info.family.isidentifier():
            raise ValueError("that is no name")
        family: Family = import_module(f"{__name__}.{info.family}")
        return family, msgspec.convert(info.settings, family.Settings)
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        raise PackageError(
            f"this release cannot arrange pictures as {info.family!r} ({error}); compile again"
        ) from error
