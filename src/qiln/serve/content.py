"""A message's content: texts and pictures, as each protocol spells them.

Every picture leaves here as an `image_url` part with a data: URL. `LLM` opens a path only for a
part of type "image", so no client can name a file.
"""

from collections.abc import Iterable, Mapping, Sequence
from reprlib import repr as brief
from typing import Annotated, Any, Literal

from pydantic import BaseModel, PlainValidator, ValidationInfo

from qiln.chat.messages import TEXT_FIELDS, text_of
from qiln.chat.pictures import LEFT_OUT, PICTURE_TYPES, is_picture
from qiln.serve.log import passing_over

Parts = list[dict[str, Any]]


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str


class _ChatPicture(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class _ResponsesPicture(BaseModel):
    type: Literal["input_image"]
    image_url: str


class _Source(BaseModel):
    type: Literal["base64"]
    media_type: str
    data: str


class _MessagesPicture(BaseModel):
    type: Literal["image"]
    source: _Source


def _text(value: Any) -> str:
    if isinstance(value, list) and any(map(is_picture, value)):
        raise ValueError("takes no picture; put it in a user's message")
    return text_of(value)


def _content(value: Any, info: ValidationInfo) -> str | Parts:
    if not isinstance(value, list) or not any(map(is_picture, value)):
        return text_of(value)
    return [_picture(part, info) if is_picture(part) else _text_part(part) for part in value]


def _tool_output(value: Any, info: ValidationInfo) -> str | Parts:
    """A client cannot take back what its tool gave, so refusing that would end the session."""
    return _content(list(map(_readable, value)) if isinstance(value, list) else value, info)


def _readable(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str) or kind in TEXT_FIELDS or kind in PICTURE_TYPES:
        return part
    if kind == "tool_reference":
        return f"The tool {part.get('tool_name')} can be called now."
    if (text := document_text(part)) is not None:
        return text
    passing_over("the tool results' parts of type", kind)
    return LEFT_OUT.format(f"part of type {kind}")


def document_text(block: Mapping[str, Any]) -> str | None:
    """Of Anthropic's documents and search results, if they are text."""
    if block["type"] not in ("document", "search_result"):
        return None
    source, content = block.get("source"), block.get("content")
    if isinstance(source, dict):
        content = source.get("data" if source.get("type") == "text" else "content")
    if content is None:
        return None
    labels = [
        each for each in (block.get("title"), source, block.get("context")) if type(each) is str
    ]
    return "\n".join([*labels, text_of(content)])


def _text_part(part: Any) -> dict[str, Any]:
    return {"type": "text", "text": text_of([part])}


def _picture(part: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    """The validation's context, if there is one, is a list that gets each picture's size."""
    url = part.get("source" if part["type"] == "image" else "image_url")
    if isinstance(url, dict) and url.get("type") == "base64" and isinstance(url.get("data"), str):
        url = f"data:;base64,{url['data']}"  # the bytes tell the format
    elif isinstance(url, dict):
        url = url.get("url")
    if not isinstance(url, str) or url[:5].lower() != "data:":
        form = "a source of type base64" if part["type"] == "image" else "image_url, a data: URL"
        given = f", not {brief(url)}" if isinstance(url, str) else ""
        raise ValueError(
            f"a picture must come in {form}{given}; this server fetches no URL and opens no file"
        )
    if info.context is not None:
        info.context.append(len(url))
    return {"type": "image_url", "image_url": url}


def _source(value: Any, info: ValidationInfo) -> Parts:
    return [_picture({"type": "image", "source": value}, info)]


def _base64(value: Any, info: ValidationInfo) -> Parts:
    if not isinstance(value, str):
        raise ValueError("must be a picture in base64")
    url = value if value[:5].lower() == "data:" else f"data:;base64,{value}"
    return [_picture({"type": "image_url", "image_url": url}, info)]


_AnyPart = _TextPart | _ChatPicture | _ResponsesPicture | _MessagesPicture
# Hints in parts, about caching or a picture's detail, mean nothing here.
Text = Annotated[str, PlainValidator(_text, json_schema_input_type=str | list[_TextPart])]
Content = Annotated[Any, PlainValidator(_content, json_schema_input_type=str | list[_AnyPart])]
ToolOutput = Annotated[
    Any, PlainValidator(_tool_output, json_schema_input_type=str | list[_AnyPart])
]
Base64Picture = Annotated[Any, PlainValidator(_base64, json_schema_input_type=str)]
PictureSource = Annotated[Any, PlainValidator(_source, json_schema_input_type=_Source)]


def joined(contents: Sequence[str | Parts]) -> str | Parts:
    """One after another. Texts in a row are lines."""
    lists = ([_text_part(each)] if isinstance(each, str) else each for each in contents)
    parts = [part for each in lists for part in each]
    return parts if any(map(is_picture, parts)) else text_of(parts)


def picture_urls(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    lists = (each["content"] for each in messages if isinstance(each["content"], list))
    return [part["image_url"] for parts in lists for part in parts if "image_url" in part]
