"""The tokens that end a reply, which a model's files often list only in part."""

from collections.abc import Iterable

from qiln.errors import QilnError
from qiln.tokenizer.tokenizer import Tokenizer

_THOUGHT, _ANSWER = "a thought", "an answer"
_EXCHANGE = (
    {"role": "user", "content": "a question"},
    {"role": "assistant", "content": _ANSWER, "thinking": _THOUGHT, "reasoning_content": _THOUGHT},
)


def stop_ids(
    listed: Iterable[int], tokenizer: Tokenizer | None, vocab_size: int
) -> tuple[int, ...]:
    """Those listed, the tokenizer's EOS, and the token with which its template ends a reply."""
    found = (*listed, tokenizer.eos_id, _end_of_turn(tokenizer)) if tokenizer else listed
    return tuple(t for t in dict.fromkeys(found) if t is not None and 0 <= t < vocab_size)


def _end_of_turn(tokenizer: Tokenizer) -> int | None:
    try:
        text = tokenizer.render_chat(_EXCHANGE, add_generation_prompt=False)
    except QilnError:  # there is no sound template, or it wants another kind of conversation
        return None
    before, answered, after = text.rpartition(_ANSWER)
    ends = [token for token in tokenizer.special_ids if after.lstrip().startswith(token)]
    if not answered or not ends:
        return None
    end = max(ends, key=len)
    # A token that also closes the reasoning comes in the middle of a reply.
    return None if end in before.partition(_THOUGHT)[2] else tokenizer.special_ids[end]
