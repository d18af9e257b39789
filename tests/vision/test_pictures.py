"""Pictures as people save them, and pictures that cannot be read."""

import base64
import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from qiln.errors import RequestError
from qiln.media.pictures import open_picture
from tests.vision.kits import picture

CLEAN = picture(40, 24)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def distance(one, other):
    return np.abs(np.asarray(one, int) - np.asarray(other, int)).mean()


def test_every_way_to_give_it_gives_the_same_pixels(tmp_path):
    data = saved(CLEAN, "PNG")
    (tmp_path / "a.png").write_bytes(data)
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    for given in (CLEAN, data, url, tmp_path / "a.png", str(tmp_path / "a.png")):
        assert open_picture(given) == CLEAN


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "PNG", "TIFF"])
def test_a_photo_that_was_taken_sideways_is_turned_upright(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(CLEAN.transpose(Image.Transpose.ROTATE_90), format, exif=exif)
    assert distance(open_picture(data), CLEAN) < 15


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_with_an_exif_tag_of_the_wrong_type_is_still_turned(orientation):
    def photo(*tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
        return saved(CLEAN, "JPEG", exif=exif)

    turned, resolution_as_text = (274, 3, 1, bytes([orientation])), (282, 2, 3, b"72")
    want = ImageOps.exif_transpose(Image.open(io.BytesIO(photo(turned))))
    assert np.array_equal(open_picture(photo(turned, resolution_as_text)), want)


def test_a_damaged_avif_is_refused():
    data = saved(CLEAN, "AVIF")
    start = data.index(b"mdat") + 4
    with pytest.raises(RequestError, match="cannot be read"):
        open_picture(data[:start] + bytes(len(data) - start))


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("P", "GIF"), ("RGBA", "WEBP")])
def test_other_modes_keep_their_colours(mode, format):
    assert distance(open_picture(saved(CLEAN.convert(mode), format)), CLEAN) < 15


def test_what_is_transparent_becomes_white():
    palette = Image.new("P", (4, 4), 0)
    palette.putpalette([0, 0, 0])
    for data in (saved(Image.new("RGBA", (4, 4)), "PNG"), saved(palette, "PNG", transparency=0)):
        assert np.asarray(open_picture(data)).min() == 255


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    grey = np.asarray(CLEAN.convert("L"))
    data = saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG")
    np.testing.assert_array_equal(np.asarray(open_picture(data))[..., 1], grey)


def _claiming(width, height):
    """A BMP's header, with no pixels behind it."""
    data = bytearray(saved(Image.new("RGB", (1, 1)), "BMP"))
    data[18:26] = np.array([width, height], "<i4").tobytes()
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "is not a file of JPEG"),
        (saved(CLEAN, "PPM"), "is not a file of JPEG"),
        (saved(CLEAN, "PNG")[:200], "cannot be read.*truncated"),
        (_claiming(10_000, 10_000), "10000 by 10000 pixels"),
        (_claiming(60_000, 60_000), "over 80,000,000 pixels"),
        ("no-such.png", "no-such.png cannot be read"),
        ("https://example.com/a.png", "fetches no URL"),
        ("data:image/png,abc", "must be base64"),
        ("data:image/png;base64,a", "cannot be read"),
        (7, "a path, bytes or a PIL image"),
    ],
    ids=range(10),
)
def test_a_bad_picture_is_refused_by_name(given, message):
    with pytest.raises(RequestError, match=message):
        open_picture(given)


@pytest.mark.parametrize(
    ("dtype", "white"), [("int32", 255), ("int32", 65535), ("float32", 1), ("float32", 255)]
)
def test_grey_of_32_bits_keeps_its_levels(dtype, white):
    levels = np.arange(256).reshape(16, 16)
    picture = open_picture(Image.fromarray((levels * white / 255).astype(dtype)))
    assert (np.asarray(picture) == levels[..., None]).all()
