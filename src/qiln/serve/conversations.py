"""Where a conversation is read. With pictures, or a long past, its body's size hides its cost."""

import base64
import io
from collections.abc import Callable
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qiln.chat.conversation import Chat
from qiln.serve.content import picture_urls
from qiln.serve.errors import ApiError
from qiln.serve.log import passing_over
from qiln.serve.route import Slow
from qiln.serve.service import ServedModel, Service
from qiln.serve.threads import LARGE_BYTES

MAX_PICTURES = 100  # in one conversation
MAX_PIXELS = 320 * 10**6  # in its files together, which bounds the time to decode them
_MOST_SCANS = 1000  # each is a pass over a JPEG's pixels, and cameras write ten at most
_MANY_MESSAGES = 256  # some templates are quadratic in them


def read_in_turn(
    service: Service, served: ServedModel, chat: Chat, read: Callable[[], Response], stored: int = 0
) -> Response:
    """`read` tokenises `chat`, of which `stored` bytes come from earlier requests."""
    urls = picture_urls(chat.messages)
    if urls and served.model.sees:
        if len(urls) > MAX_PICTURES:
            message = f"The conversation has {len(urls)} pictures; give {MAX_PICTURES} at most."
            raise ApiError(400, message)
        return _WithPictures(service, urls, read)
    if picture_urls(each for each in chat.messages if each["role"] == "tool"):
        passing_over("the pictures that tools give to", served.name)
    if stored > LARGE_BYTES or len(chat.messages) > _MANY_MESSAGES:
        return Slow(service, read)
    return read()


class _WithPictures(Slow):
    """One request's pictures are decoded at a time. Resized, they stay until its reply ends."""

    def __init__(self, service: Service, urls: list[str], read: Callable[[], Response]) -> None:
        def work() -> Response:
            if sum(map(_pixels, urls)) > MAX_PIXELS:
                message = f"The pictures have over {MAX_PIXELS:,} pixels in all; give smaller ones."
                raise ApiError(400, message)
            return read()

        super().__init__(service, work, service.lanes.pictures)
        self._count = len(urls)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.pictures.holding(self._count):
            await super().__call__(scope, receive, send)


def _pixels(url: str) -> int:
    """From the file's header. 0 if the model's own reader will refuse it, and say why."""
    from PIL import Image

    from qiln.media.pictures import FORMATS, MOST_PIXELS

    pixels = scans = 0
    with suppress(Exception):
        data = base64.b64decode(url.partition(",")[2])
        with Image.open(io.BytesIO(data), formats=FORMATS) as picture:
            pixels = picture.width * picture.height
            scans = data.count(b"\xff\xda") if picture.info.get("progressive") else 0
    if scans > _MOST_SCANS:
        raise ApiError(400, f"A picture is a JPEG of over {_MOST_SCANS} scans; save it again.")
    return pixels if pixels <= MOST_PIXELS else 0
