"""The turns of a conversation, and forgetting the oldest once they outgrow the context."""

from collections.abc import Callable, Sequence
from typing import Any

Turns = list[dict[str, Any]]  # the user's and the assistant's in turn, ending with the user's

_REPLY_SHARE = 4  # old turns make way until a quarter of the context is free for the reply


def user_message(text: str, pictures: Sequence[Any] = ()) -> dict[str, Any]:
    """Pictures come before the text, as the models that see were trained."""
    parts = [{"type": "image", "image": picture} for picture in pictures]
    parts += [{"type": "text", "text": text}] if text else []
    return {"role": "user", "content": parts if pictures else text}


def latest_that_fit(
    turns: Turns, length: Callable[[Turns], int], ctx_len: int, max_tokens: int | None
) -> Turns:
    """The latest turns that leave room for a reply. `length` counts their prompt's tokens."""
    limit = ctx_len - min(max_tokens or ctx_len, ctx_len // _REPLY_SHARE)
    while len(turns) > 1 and length(turns) > limit:
        # Forgetting loses the cached KV, so it frees half of the context at once.
        turns, limit = turns[2:], ctx_len // 2
    return turns
