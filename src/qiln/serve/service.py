"""What the routes share: the models, the lanes, the limits and the metrics."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from qiln.chat.conversation import Chat
from qiln.serve.budget import Budget
from qiln.serve.metrics import Metrics
from qiln.serve.models.model import ServedModel
from qiln.serve.models.pool import Pool
from qiln.serve.settings import ServerSettings
from qiln.serve.threads import Lanes

__all__ = ["ServedModel", "Service"]

MOST_PICTURES_HELD = 200


class Service:
    def __init__(self, models: Pool, settings: ServerSettings) -> None:
        self.models, self.settings = models, settings
        self.metrics = Metrics(models)
        self.lanes = Lanes()
        self.pictures = Budget(MOST_PICTURES_HELD, "pictures")
        sees = models.catalogue is not None or any(model.sees for model in models.loaded())
        self.picture_bytes = settings.max_picture_bytes if sees else 0  # that a body may have
        self.started = int(time.time())

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Chat:
        """A conversation, with the operator's choices."""
        return Chat(messages, format=self.settings.chat_format, **options)
