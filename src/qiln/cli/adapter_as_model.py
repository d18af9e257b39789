"""`qiln run ADAPTER`: an adapter in the model's place stands for its base model, with it loaded."""

import os
from argparse import Namespace

from qiln.checkpoint.hub import Hub, Repository, known_repository, open_repository
from qiln.cli.flags import HUB_NAMES, given
from qiln.errors import CheckpointError
from qiln.progress import notice


def put_base_in_place(args: Namespace) -> None:
    repository = _repository(args.model, Hub(**given(args, *HUB_NAMES)))
    files = repository.files if repository else ()
    # Some trainers leave the base model's config.json beside an adapter, so weights decide.
    has_model = any(name.startswith("model.safetensors") for name in files)
    if repository is None or "adapter_config.json" not in files or has_model:
        return
    from qiln.adapters.base import base_of
    from qiln.adapters.reader import adapter_files

    name = os.path.basename(os.path.abspath(args.model))
    source = args.model
    if args.revision is not None:  # an adapter is otherwise taken from its main branch
        repository.fetch(adapter_files(repository.files))
        source = os.fspath(repository.folder)
    args.model, args.revision = base_of(repository)
    args.adapter = [(name, source), *(args.adapter or ())]
    args.use_adapter = args.use_adapter or name
    notice(f"{name} is an adapter for {args.model}")


def _repository(model: str, hub: Hub) -> Repository | None:
    """None if it is no adapter's. The hub is asked only where loading would have to ask it."""
    if os.path.isfile(model):
        return None
    try:
        if known := known_repository(model, hub):
            return known
    except CheckpointError:  # loading has the better message
        return None
    from qiln.pipeline import recipe_for

    return (
        None if recipe_for(model, hub=hub).key_without_download() else open_repository(model, hub)
    )
