"""Takes pictures out of messages, and leaves words that say where they go in the prompt.

Fitting and templates then see only text. The words have a random part, so that nobody can type one.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from reprlib import repr as brief
from typing import Any, TypeVar

from qiln.chat.messages import text_of
from qiln.chat.reply import JsonObject
from qiln.errors import RequestError

T = TypeVar("T")

_RANDOM = f"QILNx{os.urandom(8).hex()}x"
# "Marked": the template has written the picture's marker here. "InText": the picture is still
# part of a text. "Typed": this is one of the model's words for pictures, which somebody typed.
STAND_IN = re.compile(f"{_RANDOM}(Marked|InText|Typed)([0-9]+)x")
_IN_TEXT = re.compile(f"{_RANDOM}InText([0-9]+)x")

PICTURE_TYPES = ("image", "image_url", "input_image")
LEFT_OUT = "[A {} was left out here, as this model cannot read it.]"
_VIDEO_TYPES = ("video", "video_url", "input_video")


def take_pictures(messages: Any, sees: bool) -> tuple[Any, list[Any]]:
    """The messages with text alone, and each picture as it was given.

    A model that cannot see is told of a tool's picture: refusing it would end an agent's work.
    """
    pictures: list[Any] = []

    def stand_in(part: Mapping[str, Any]) -> str:
        pictures.append(_picture_of(part))
        return f"{_RANDOM}InText{len(pictures) - 1}x"

    def without_pictures(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple) or not any(map(is_picture, content)):
            return message
        if not sees and message.get("role") == "tool":
            told = [LEFT_OUT.format("picture") if is_picture(part) else part for part in content]
            return {**message, "content": text_of(told)}
        runs = (
            "".join(map(stand_in, run)) if are_pictures else text_of(list(run))
            for are_pictures, run in groupby(content, is_picture)
        )
        return {**message, "content": "".join(runs)}

    if isinstance(messages, list | tuple):
        messages = list(map(without_pictures, messages))
    return messages, pictures


def with_typed_words_hidden(value: T, words: Sequence[str]) -> T:
    """In any JSON value. `words` are those that would otherwise claim a picture's rows."""
    text = json.dumps(value)
    if not any(word in text for word in words):
        return value
    for index, word in enumerate(words):
        text = text.replace(word, f"{_RANDOM}Typed{index}x")
    hidden: T = json.loads(text)
    return hidden


def render_with_pictures(
    turns: list[JsonObject], marker: str, render: Callable[[list[JsonObject]], str]
) -> str:
    """The template places a user's pictures if it can. Any others stay where they are in a text."""
    users = (turn["content"] for turn in turns if turn["role"] == "user")
    numbers = [number for content in users for number in _IN_TEXT.findall(content)]
    if numbers and marker:
        try:
            first, *rest = render(list(map(_in_parts, turns))).split(marker)
        except RequestError:
            return render(turns)
        if len(rest) == len(numbers):
            pairs = zip(numbers, rest, strict=True)
            return first + "".join(f"{_RANDOM}Marked{number}x{text}" for number, text in pairs)
    return render(turns)


def _in_parts(turn: JsonObject) -> JsonObject:
    texts = _IN_TEXT.split(turn["content"])[::2]
    if turn["role"] != "user" or len(texts) == 1:
        return turn
    parts = []
    for text in texts:
        parts += [{"type": "text", "text": text}] if text else []
        parts.append({"type": "image"})
    return {**turn, "content": parts[:-1]}


def is_picture(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in _VIDEO_TYPES:
        raise RequestError("a message has a video, and Qiln reads no video; give single pictures")
    return kind in PICTURE_TYPES


def _picture_of(part: Mapping[str, Any]) -> Any:
    """Only a part of type "image" can name a file, so that no protocol's URL can."""
    if part["type"] == "image":
        given = [part[key] for key in ("image", "path", "url") if part.get(key) is not None]
        if len(given) != 1:
            raise RequestError("a picture is {'type': 'image', 'image': a path, bytes or an image}")
        return given[0]
    url = part.get("image_url")
    url = url.get("url") if isinstance(url, Mapping) else url
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise RequestError(
            f"image_url is {brief(url)}, but Qiln fetches nothing; give a data: URL that holds "
            "the picture in base64"
        )
    return url
