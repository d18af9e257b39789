"""Opens a picture as people have it, and gives it upright, in 8-bit RGB, on white."""

import base64
import io
import os
from reprlib import repr as brief
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from qiln.errors import RequestError
from qiln.wording import first_line, size_text

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MOST_BYTES = 64 * 10**6
MOST_PIXELS = 80 * 10**6  # of the file; under the number at which Pillow warns
_LONGEST_SIDE = 65_535  # as in JPEG; Pillow's memory grows with a side as well as with the area
_BAND_PIXELS = 2**20
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_picture(given: Any) -> Image.Image:
    """From a path, a file's bytes, a data: URL or a Pillow image. Only a first frame counts."""
    name = "the picture"
    try:
        if not isinstance(given, Image.Image):
            name, data = read_picture(given)
            given = Image.open(io.BytesIO(data), formats=FORMATS)
        if not 0 < given.width * given.height <= MOST_PIXELS:
            raise RequestError(
                f"{name} has {given.width} by {given.height} pixels; give 1 to {MOST_PIXELS:,}"
            )
        if max(given.size) > _LONGEST_SIDE:
            raise RequestError(f"{name} has a side of over {_LONGEST_SIDE:,} pixels; crop it")
        given = _upright(given)  # which frees a picture that was opened here
        return _in_rgb_by_bands(given)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"{name} is not a file of {', '.join(FORMATS)}; convert it") from None
    except Image.DecompressionBombError:
        raise RequestError(f"{name} has over {MOST_PIXELS:,} pixels; give a smaller one") from None
    except Exception as error:  # Pillow's readers raise many kinds, such as AVIF's RuntimeError
        reason = getattr(error, "strerror", None) or first_line(error)
        raise RequestError(f"{name} cannot be read ({reason}); check the file") from None


def read_picture(given: Any) -> tuple[str, bytes]:
    name = "the picture"
    if isinstance(given, str) and given[:5].lower() == "data:":
        kind, _, encoded = given.partition(",")
        if not kind.lower().endswith(";base64"):
            raise RequestError("a picture's data: URL must be base64, as in data:image/png;base64,")
        given = base64.b64decode(encoded)
    elif isinstance(given, str) and given.lower().startswith(("http://", "https://")):
        raise RequestError(f"Qiln fetches no URL, such as {brief(given)}; give the picture itself")
    elif isinstance(given, str | os.PathLike):
        name = f"the picture {os.fspath(given)[:200]}"
        try:
            with open(os.path.expanduser(given), "rb") as file:
                given = file.read(MOST_BYTES + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise RequestError(f"{name} cannot be read ({reason}); check its path") from None
    if not isinstance(given, bytes | bytearray | memoryview):
        raise RequestError(f"a picture is a path, bytes or a PIL image, not {brief(given)}")
    if len(given) > MOST_BYTES:
        raise RequestError(f"{name} is over {size_text(MOST_BYTES)}; give a smaller file")
    return name, bytes(given)


def _upright(picture: Image.Image) -> Image.Image:
    """Pillow's exif_transpose also writes the EXIF data anew, and fails at a tag of an odd type."""
    picture.load()  # which turns a TIFF by itself
    turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture.copy() if turn is None else picture.transpose(turn)


def _in_rgb_by_bands(picture: Image.Image) -> Image.Image:
    """Converting makes several copies, which of a whole picture could take gigabytes."""
    if picture.mode == "RGB" and not picture.has_transparency_data:
        return picture
    whole, rows = Image.new("RGB", picture.size), _BAND_PIXELS // picture.width
    white = _white_level(picture)
    for top in range(0, picture.height, rows):
        band = picture.crop((0, top, picture.width, min(top + rows, picture.height)))
        whole.paste(_in_rgb(band, white), (0, top))
    return whole


def _white_level(picture: Image.Image) -> int:
    """Grey of 32 bits states no range, so it gets a usual one. Filters may overshoot it."""
    if picture.mode not in ("I", "F"):
        return 65535 if picture.mode.startswith("I") else 255
    brightest = np.max(picture.getextrema())
    if picture.mode == "F" and brightest < 2:
        return 1
    return 255 if brightest < 512 else 65535


def _in_rgb(picture: Image.Image, white_level: int) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # grey that Pillow would clip at 255, and not scale
        levels = np.clip(np.nan_to_num(np.asarray(picture)) / white_level, 0, 1) * 255
        picture = Image.fromarray(levels.round().astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
