"""The /commands of `qiln chat`."""

import os
import re
import shlex
from contextlib import suppress

from qiln.wording import suggestion

COMMANDS = {
    "/reset": "start a new conversation",
    "/adapter": "switch to the adapter NAME, or without a name to the base model",
    "/image": "show the picture at PATH with the next message",
    "/help": "show this list",
    "/exit": "leave; so do /quit and Ctrl-D",
}
_ARGUMENTS = {"/adapter": " [NAME]", "/image": " PATH"}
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


def path_in(argument: str) -> str:
    """A terminal puts quotes round a file that is dragged in, or backslashes before its spaces."""
    with suppress(ValueError):
        if not os.path.exists(argument) and len(words := shlex.split(argument)) == 1:
            return words[0]
    return argument


def command_list() -> str:
    usage = {name: name + _ARGUMENTS.get(name, "") for name in COMMANDS}
    return "\n".join(f"  {usage[name]:<17}{meaning}" for name, meaning in COMMANDS.items())


def complaint(command: str) -> str:
    if command in (*COMMANDS, *EXITS):
        return f"{command} takes nothing after it"
    return f"unknown command {command}{suggestion(command, COMMANDS, cutoff=0.7)}"
