"""Takes a multipart upload to a temporary file as it comes, within the server's limits."""

import asyncio
from contextlib import AsyncExitStack

from starlette.datastructures import FormData, Headers
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from qiln.serve.budget import Budget
from qiln.serve.errors import ApiError
from qiln.serve.outlet import in_time
from qiln.serve.settings import ServerSettings

UPLOAD_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_LARGEST_HELD = 4
_MOST_FIELDS = 200
_FIELD_BYTES = 16 * 1024


class Uploads:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._held = Budget(_LARGEST_HELD * settings.max_audio_bytes, "bytes of recordings")

    async def read(self, scope: Scope, receive: Receive, at_end: AsyncExitStack) -> FormData:
        headers = Headers(scope=scope)
        self._check_origin(headers)
        if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise ApiError(415, "Send the recording as multipart/form-data, in the field 'file'.")
        if (declared := headers.get("content-length", "")).isdecimal():
            self._check_size(int(declared))
        size, receive = 0, in_time(receive, self._settings.client_timeout_seconds)
        at_end.callback(lambda: self._held.take(-size))

        async def limited() -> Message:
            nonlocal size
            await asyncio.sleep(0)  # a fast upload must not keep the loop to itself
            message = await receive()
            more = len(message.get("body", b""))
            self._check_size(size + more)
            self._held.take(more)
            size += more
            return message

        form = Request(scope, limited).form(
            max_files=1, max_fields=_MOST_FIELDS, max_part_size=_FIELD_BYTES
        )
        try:
            return await at_end.enter_async_context(form)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid multipart data: {error}.") from None
        except OSError as error:
            raise ApiError(503, f"The recording cannot be stored: {error.strerror}.") from None

    def _check_origin(self, headers: Headers) -> None:
        """Any web page can post a form to a local server, and the browser does not ask first."""
        origin, allowed = headers.get("origin"), self._settings.allowed_origins
        if origin is None or headers.get("sec-fetch-site") == "same-origin":
            return
        if origin.partition("://")[2] != headers.get("host") and not {origin, "*"} & {*allowed}:
            message = f"Pages of {origin[:100]!r} may not call this server; see --allow-origin."
            raise ApiError(403, message, code="origin_not_allowed")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_audio_bytes):
            message = (
                f"The upload is larger than the limit of {limit} bytes. "
                "Send it as MP3 or Opus, or in parts."
            )
            raise ApiError(413, message, param="file", code="body_too_large")
