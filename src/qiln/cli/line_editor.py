"""Reading messages at a terminal, with editing, history and pasting."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_state_dir
from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from qiln.cli.chat_commands import COMMANDS, EXITS, command_in
from qiln.progress import notice

_SPACING_KEYS = (Keys.Enter, Keys.ControlJ, Keys.Tab)


class LineEditor:
    def __init__(self, keep_history: bool) -> None:
        # Only menus need the cursor's position, and a terminal that does not tell it costs a wait.
        os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation=lambda width, line, wraps: "    " if wraps else "... ",
            reserve_space_for_menu=0,
            key_bindings=ConditionalKeyBindings(_key_bindings(), ~is_searching),
            enable_suspend=True,
            history=_History() if keep_history else None,
            # In `qiln chat > replies.txt`, the editor must still draw on the terminal.
            output=None if sys.stdout.isatty() else create_output(always_prefer_tty=True),
        )

    def read(self) -> str | None:
        """None after Ctrl-D."""
        try:
            return self._session.prompt()
        except EOFError:
            return None


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    @keys.add("c-j")
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_within_paste(event):
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab")
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @keys.add("c-c")
    def clear_or_leave(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return keys


def _is_within_paste(event: KeyPressEvent) -> bool:
    """Whether more text came together with this Enter.

    Some terminals do not mark a paste, and none marks one that is made during a reply.
    """
    event.key_processor.feed_multiple(event.app.input.read_keys())
    waiting = event.key_processor.input_queue
    if event.data == "\r" and waiting and waiting[0].key == Keys.ControlJ:
        waiting.popleft()  # CR LF is one line's end
    next_line = re.split("[\r\n]", "".join(key.data for key in waiting))[0]
    is_typed_ahead = command_in(next_line) in (*COMMANDS, *EXITS)
    if not waiting or is_typed_ahead or command_in(event.current_buffer.text):
        return False
    return waiting[0].key in _SPACING_KEYS or not isinstance(waiting[0].key, Keys)


class _History(FileHistory):
    """Only its owner may read it, and the chat goes on without it."""

    def __init__(self) -> None:
        folder = os.environ.get("QILN_HOME") or user_state_dir("qiln")
        self._path = Path(folder).expanduser() / "chat-history"
        self._works = True
        super().__init__(self._path)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
        except OSError as error:
            self._give_up(error)

    def load_history_strings(self) -> Iterable[str]:
        return super().load_history_strings() if self._works else ()

    def store_string(self, string: str) -> None:
        try:
            if self._works:
                super().store_string(string.encode(errors="replace").decode())
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._works = False
        notice(f"cannot write {self._path} ({error.strerror}), so history ends with this chat")
