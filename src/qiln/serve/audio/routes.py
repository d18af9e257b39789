"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
from contextlib import AsyncExitStack, suppress
from reprlib import repr as brief

from fastapi import APIRouter, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qiln.media.audio.reading import Recording, require_decoder
from qiln.serve.audio.form import Asked, read_form
from qiln.serve.audio.reply import TranscriptReply, failure
from qiln.serve.audio.upload import UPLOAD_PATHS, Uploads
from qiln.serve.errors import ApiError
from qiln.serve.holding import with_model
from qiln.serve.job import Waiting
from qiln.serve.reply import SSE_COMMENT
from qiln.serve.route import abandon
from qiln.serve.service import ServedModel, Service

_OPENAI_MODEL = "whisper-1"  # many programs have no setting for another name
_MOST_AT_ONCE = 32  # each holds minutes of samples; the others wait on disk


def audio_routes(service: Service) -> APIRouter:
    router, uploads = APIRouter(), Uploads(service.settings)
    turns = asyncio.Semaphore(_MOST_AT_ONCE)

    def start(asked: Asked) -> Response:
        name = f"the file {brief(asked.file.filename or '')}"
        recording = Recording(asked.file.file, name, service.settings.max_audio_seconds)
        recording.check()  # before a model is loaded for it

        def reply(served: ServedModel) -> Response:
            return TranscriptReply(service, served, asked, recording, turns)

        waiting = Waiting(lambda: SSE_COMMENT, failure) if asked.stream else None
        try:
            return with_model(service, asked.model, "transcribe", reply, waiting=waiting)
        except ApiError as error:
            if (asked.model, error.code) != (_OPENAI_MODEL, "model_not_found"):
                raise
            try:
                name = service.models.find(None, "transcribe").name
            except ApiError:  # there are several to choose from
                raise error from None
        return with_model(service, name, "transcribe", reply, waiting=waiting)

    class Upload(Response):
        """Reads the body too, so that its file lasts until the reply has been sent."""

        def __init__(self, task: str) -> None:
            super().__init__()
            self._task = task

        async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
            if not service.models.may_offer("transcribe"):
                message = "No model here recognises speech. Serve one, such as openai/whisper-base."
                raise ApiError(400, message, param="model")
            require_decoder()
            async with AsyncExitStack() as at_end:
                with suppress(ClientDisconnect):
                    asked = read_form(await uploads.read(scope, receive, at_end), self._task)
                    response = await service.lanes.run(0, lambda: start(asked), abandon)
                    await response(scope, receive, send)

    @router.post(UPLOAD_PATHS[0])
    async def transcriptions() -> Response:
        return Upload("transcribe")

    @router.post(UPLOAD_PATHS[1])
    async def translations() -> Response:
        return Upload("translate")

    return router
