"""Prompts and pictures as conversations of one turn."""

from collections.abc import Iterable
from typing import Any

from QEfficient._pictures.fetching import load_picture
from QEfficient.generation._prompts import Prompts, list_prompts
from qiln.errors import RequestError
from qiln.inputs import whole_number

Conversation = list[dict[str, Any]]


def conversations(
    prompts: Prompts, images: Any, width: int | None = None, height: int | None = None
) -> list[Conversation]:
    """`images` has one for each prompt, or is None. A size, if given, is that of them all."""
    texts = list_prompts(prompts)
    if images is None:
        return [_turn(text) for text in texts]
    several = isinstance(images, Iterable) and not isinstance(images, str | bytes)
    images = list(images) if several else [images]
    if len(images) != len(texts):
        raise RequestError(f"{len(texts)} prompts came with {len(images)} images; give one each")
    pictures = list(map(load_picture, images))
    if width is not None or height is not None:
        width = whole_number("image_width", width, RequestError, 1, 2**13)
        height = whole_number("image_height", height, RequestError, 1, 2**13)
        pictures = [picture.resize((width, height)) for picture in pictures]
    return list(map(_turn, texts, pictures))


def processed(processor: Any, conversation: Conversation) -> Any:
    return processor.apply_chat_template(
        conversation,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def _turn(text: str, *pictures: Any) -> Conversation:
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
