"""The /commands of `qiln chat`."""

import re

from qiln.wording import suggestion

COMMANDS = {
    "/reset": "start a new conversation",
    "/adapter": "switch to the adapter NAME, or without a name to the base model",
    "/help": "show this list",
    "/exit": "leave; so do /quit and Ctrl-D",
}
EXITS = ("/exit", "/quit")
KEYS = (
    "Alt-Enter, or \\ before Enter, starts a new line.\n"
    "Up recalls a message, Ctrl-R searches for one, and Ctrl-C stops a reply."
)
# One line, whose first word is no path: "/etc/hosts is empty" is a message.
_COMMAND = re.compile(r"(/[\w?-]*)(?: .*)?")


def command_in(text: str) -> str | None:
    """The first word, if the text has the shape of a command, known or not."""
    match = _COMMAND.fullmatch(text.rstrip())
    return match[1] if match else None


def command_list() -> str:
    usage = {name: f"{name} [NAME]" if name == "/adapter" else name for name in COMMANDS}
    return "\n".join(f"  {usage[name]:<17}{meaning}" for name, meaning in COMMANDS.items())


def complaint(command: str) -> str:
    if command in (*COMMANDS, *EXITS):
        return f"{command} takes nothing after it"
    return f"unknown command {command}{suggestion(command, COMMANDS, cutoff=0.7)}"
