"""From messages to a prompt, and from a reply to reasoning, text and calls."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qiln.chat.conversation import Chat
    from qiln.chat.parser import parse_reply
    from qiln.chat.reply import Part, Reply, ToolCall

__all__ = ["Chat", "Part", "Reply", "ToolCall", "parse_reply"]
_MODULES = {"Chat": "conversation", "parse_reply": "parser"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that a plain prompt pays nothing for conversations."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'reply')}"), name)
