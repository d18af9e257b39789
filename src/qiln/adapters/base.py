"""Finds the base model of an adapter that was named in a model's place."""

import re
from pathlib import Path

from qiln.adapters.reader import CONFIG_FILE, read_config
from qiln.checkpoint.hub import Repository
from qiln.errors import AdapterError
from qiln.progress import notice

# Unsloth publishes each bitsandbytes copy under its original's name, with this at the end.
_FOUR_BIT_COPY = re.compile(r"(unsloth/.+?)(?:-unsloth)?-bnb-4bit", re.IGNORECASE)


def base_of(adapter: Repository) -> tuple[str, str | None]:
    """The model that its config names, and that model's revision."""
    adapter.fetch([CONFIG_FILE])
    config = read_config(adapter.folder / CONFIG_FILE)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    advice = f"give the base model, with --adapter NAME={adapter.name}"
    if not isinstance(base, str) or not base:
        raise AdapterError(f"the adapter {adapter.name} does not name its base model; {advice}")
    if Path(base).exists():
        return base, None
    if base.startswith(("/", ".", "~")) or base.count("/") > 1:
        raise AdapterError(
            f"the adapter {adapter.name} was trained on {base}, which is not on this machine; "
            f"{advice}"
        )
    if copy := _FOUR_BIT_COPY.fullmatch(base):
        notice(f"{base} is a 4-bit copy of {copy[1]}, which is used in its place")
        return copy[1], None
    return base, revision if isinstance(revision, str) and revision else None
