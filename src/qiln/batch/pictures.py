"""The pictures in a row's messages. A row holds their paths, and files are read when it runs."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qiln.batch.entry import Entry, Item
from qiln.errors import RequestError

Part = dict[str, Any]

# A row keeps its pixels until it is answered, so fewer of these are started ahead than of texts.
ROWS_AHEAD = 16

_TYPES = ("image", "image_url", "input_image")
_HOLDERS = ("messages", "input", "content", "output")  # in messages, and in OpenAI's bodies
_SOURCES = ("image", "path", "url")
_URLS = ("data:", "http://", "https://")


def with_parts(value: Any, change: Callable[[Part], Any]) -> Any:
    """A copy of a prompt, in which each picture's part has been through `change`."""
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [with_parts(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") in _TYPES:
        return change(value)
    return value | {key: with_parts(value[key], change) for key in _HOLDERS if key in value}


def with_files(prompt: Any, change: Callable[[str | bytes], Any]) -> Any:
    """Likewise, for each picture that is given as a path, or as a file's bytes."""

    def changed(part: Part) -> Part:
        return part | {key: change(part[key]) for key in _file_keys(part)}

    return with_parts(prompt, changed)


def has_pictures(item: Item) -> bool:
    parts: list[Part] = []
    if isinstance(item, Entry):
        with_parts(item.prompt, parts.append)
    return bool(parts)


def relative_to(folder: str, item: Item) -> Item:
    def found(file: str | bytes) -> str | bytes:
        return os.path.join(folder, os.path.expanduser(file)) if isinstance(file, str) else file

    if isinstance(item, Entry) and has_pictures(item):
        return replace(item, prompt=with_files(item.prompt, found))
    return item


def file_bytes(file: str | bytes) -> bytes:
    from qiln.media.pictures import read_picture

    return read_picture(file)[1]


def with_data_urls(body: Part, url: str) -> Part:
    """For OpenAI's routes, which open no file."""
    from base64 import b64encode

    def inline(part: Part) -> Part:
        if not (keys := _file_keys(part)):
            return part
        data = f"data:image/png;base64,{b64encode(file_bytes(part[keys[0]])).decode()}"
        if url == "/v1/responses":
            return {"type": "input_image", "image_url": data}
        return {"type": "image_url", "image_url": {"url": data}}

    inlined: Part = with_parts(body, inline)
    return inlined


def file_at_fault(item: Item) -> RequestError | None:
    """For a row that failed where only its pictures' bytes were known, and not their names."""
    from qiln.media.pictures import open_picture

    try:
        with_files(item.prompt if isinstance(item, Entry) else "", lambda f: open_picture(f).size)
    except RequestError as error:
        return error
    return None


def _file_keys(part: Part) -> list[str]:
    def is_file(given: Any) -> bool:
        is_path = isinstance(given, str) and not given[:8].lower().startswith(_URLS)
        return is_path or isinstance(given, bytes)

    return [key for key in _SOURCES if part["type"] == "image" and is_file(part.get(key))]
