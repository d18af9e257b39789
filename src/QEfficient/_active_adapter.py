"""The adapter that answers when a caller names none, as noted beside an export or a package."""

import json
from pathlib import Path

from qiln.checkpoint.files import read_json
from qiln.errors import AdapterError
from qiln.info import BakedAdapter
from qiln.pipeline import stage_of
from qiln.store.disk import write_atomically, writing_to
from qiln.store.manifest import as_export, as_package, read_manifest

_RECORD = "qefficient_adapter.json"


def write_active_adapter(folder: Path, adapter: BakedAdapter | None) -> None:
    """None is the base model."""
    with writing_to(folder):
        if adapter is None:
            (folder / _RECORD).unlink(missing_ok=True)
        elif kind := stage_of(folder):
            record = {"key": read_manifest(folder, kind).key, **vars(adapter)}
            write_atomically(folder / _RECORD, json.dumps(record))


def read_active_adapter(folder: Path) -> BakedAdapter | None:
    record = read_json(folder / _RECORD, optional=True)
    kind = stage_of(folder) if record else None
    if kind is None or record.get("key") != read_manifest(folder, kind).key:
        return None
    return BakedAdapter(str(record.get("name")), str(record.get("digest")))


def active_lora_id(folder: Path) -> int:
    active, kind = read_active_adapter(folder), stage_of(folder)
    if active is None or kind is None:
        return 0
    made = (as_package if kind == "package" else as_export)(read_manifest(folder, kind))
    for number, baked in enumerate(made.info.adapters, 1):
        if baked.digest == active.digest:
            return number
    raise AdapterError(
        f"the active adapter {active.name!r} was loaded after {folder} was made; "
        "call the model's export() or compile() again, and use what it returns"
    )
