"""A picture that the user's own command or script names by its URL. The server never comes here."""

from http.client import HTTPException
from typing import Any
from urllib.request import Request, urlopen

from PIL.Image import Image

from qiln.errors import RequestError
from qiln.media.pictures import MOST_BYTES, open_picture
from qiln.version import VERSION
from qiln.wording import first_line

_SECONDS_OF_SILENCE = 30


def is_url(given: Any) -> bool:
    return isinstance(given, str) and given.lower().startswith(("http://", "https://"))


def load_picture(given: Any) -> Image:
    """From a URL, or from anything that `open_picture` takes."""
    if not is_url(given):
        return open_picture(given)
    try:
        request = Request(given, headers={"User-Agent": f"qiln/{VERSION}"})
        with urlopen(request, timeout=_SECONDS_OF_SILENCE) as response:
            return open_picture(response.read(MOST_BYTES + 1))
    except (OSError, ValueError, HTTPException) as error:
        address = given.partition("?")[0][:200]  # a query may hold a secret
        raise RequestError(f"cannot get a picture from {address}: {first_line(error)}") from None
