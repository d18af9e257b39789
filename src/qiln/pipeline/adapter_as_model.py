"""An adapter that is named in a model's place stands for its base model, with it loaded."""

import os

from qiln.checkpoint.hub import Hub, Repository, known_repository, open_repository
from qiln.checkpoint.layout import is_head
from qiln.errors import CheckpointError
from qiln.pipeline import recipe_for

_ADAPTER_CONFIG = "adapter_config.json"


def adapter_and_base(model: str, hub: Hub) -> tuple[str, str, str | None] | None:
    """The adapter's source, its base model and that one's revision. None: it is no adapter."""
    if is_head(model) and hub.revision is None:
        from qiln.adapters.head import read_head

        return model, *read_head(model).encoder(hub)
    repository = _repository(model, hub)
    if repository is None or _ADAPTER_CONFIG not in repository.files:
        return None
    # Some trainers leave the base model's config.json beside an adapter, so weights decide.
    if any(name.startswith("model.safetensors") for name in repository.files):
        return None
    from qiln.adapters.base import base_of
    from qiln.adapters.reader import adapter_files

    source = model
    if hub.revision is not None:  # an adapter is otherwise taken from its main branch
        repository.fetch(adapter_files(repository.files))
        source = os.fspath(repository.folder)
    return source, *base_of(repository)


def _repository(model: str, hub: Hub) -> Repository | None:
    """None if it is no adapter's. The hub is asked only where loading would have to ask it."""
    if os.path.exists(model) and not os.path.exists(os.path.join(model, _ADAPTER_CONFIG)):
        return None  # without listing the folder, which loading will do
    try:
        if known := known_repository(model, hub):
            return known
    except CheckpointError:  # loading has the better message
        return None
    return (
        None if recipe_for(model, hub=hub).key_without_download() else open_repository(model, hub)
    )
