"""One store of responses for all replicas, since a conversation's next turn may reach any."""

import uuid
from typing import Any

import ray
from ray.exceptions import RayActorError

from qiln.serve.responses.store import Store, StoredResponse


def store_name() -> str:
    return f"qiln-responses-{uuid.uuid4().hex}"


class SharedStore(Store):
    """The first replica to need the actor starts it. It ends with that one, and is started anew."""

    def __init__(self, name: str, most_bytes: int) -> None:
        super().__init__(most_bytes)
        actors: Any = ray.remote(Store)
        self._actors = actors.options(name=name, get_if_exists=True, num_cpus=0)
        self._actor: Any = None

    def put(self, owner: str, response_id: str, entry: StoredResponse) -> bool:
        return bool(self._call("put", owner, response_id, entry))

    def find(self, owner: str, response_id: str, remove: bool) -> StoredResponse | None:
        entry: StoredResponse | None = self._call("find", owner, response_id, remove)
        return entry

    def _call(self, method: str, *arguments: object) -> Any:
        for _ in range(2):
            with self._lock:
                actor = self._actor = self._actor or self._actors.remote(self._most_bytes)
            try:
                return ray.get(getattr(actor, method).remote(*arguments))
            except RayActorError:
                self._actor = None
        return None
