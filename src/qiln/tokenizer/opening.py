"""The tokens that a model expects before any text. Without them, some predict nonsense."""

from qiln.errors import QilnError
from qiln.tokenizer.tokenizer import Tokenizer

_PROBE = "a"


def opening_ids(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before a prompt, or else the BOS that the chat template writes."""
    whole, bare = tokenizer.encode(_PROBE), tokenizer.encode(_PROBE, add_special=False)
    if bare and bare[0] in whole[1:] and whole[0] != bare[0]:
        return whole[: whole.index(bare[0])]
    if tokenizer.bos_id is None or not tokenizer.has_chat_template:
        return []
    try:
        chat = tokenizer.encode_chat([{"role": "user", "content": _PROBE}])
    except QilnError:
        return []
    # Some name as BOS the token that opens every turn, which says nothing of a text's start.
    return chat[:1] if chat[:1] == [tokenizer.bos_id] and chat[0] not in chat[1:] else []


def with_opening(opening: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(opening)] == opening else opening + ids
