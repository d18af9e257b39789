"""`qiln chat` at a real pseudo-terminal, and with piped input."""

import io
import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pexpect
import pytest

from qiln import LLM, Sampling
from qiln.cli import main
from qiln.cli.commands import chat
from tests.support.adapters import tiny_adapter
from tests.support.talker import PAUSE, Talker

UP, LEFT, CTRL_A, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x12"
DIM, NORMAL, PASTE_ON = "\x1b[2m", "\x1b[22m", "\x1b[?2004h"
HOSTILE = "a\x1b]52;c;aGk=\x07\x1b[2J\x9b1m\rb"
# The real command over a scripted model, which reports its prompts at the end.
PROGRAM = """
import json, pathlib, signal, sys
from qiln.cli.commands import chat
from qiln.cli import main
from tests.support.talker import Talker

folder, text, *flags = sys.argv[1:]
talker = Talker(pathlib.Path(folder))
talker.text = text
chat.open_llm = lambda args: talker.llm
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGUSR1, lambda *_: talker.resume())
status = main(["chat", folder, *flags])
pathlib.Path(folder, "prompts").write_text(json.dumps(talker.prompts))
sys.exit(status)
"""


class Terminal:
    def __init__(self, child, folder):
        self.child, self.folder = child, folder
        child.delaybeforesend = None
        child.expect_exact(PASTE_ON)

    def type(self, keys, then):
        self.child.send(keys)
        self.child.expect_exact(then)
        return self.child.before

    def enter(self, keys):
        """Gives all that is shown, up to the next prompt."""
        return self.type(keys, PASTE_ON)

    def leave(self, key=CTRL_D, status=0):
        """Gives the last message of each prompt that the model got."""
        self.child.send(key)
        self.child.expect(pexpect.EOF)
        assert self.child.wait() == status
        self.prompts = json.loads((self.folder / "prompts").read_text())
        return [p.rpartition("user: ")[2].removesuffix("\nassistant:") for p in self.prompts]


@pytest.fixture
def terminal(tmp_path):
    folder = tmp_path / "model"
    with ExitStack() as stack:

        def start(*flags, text="Hello.", stdout="/dev/tty", **env):
            env = {"TERM": "xterm", "NO_COLOR": "", "QILN_HOME": str(tmp_path / "home"), **env}
            command = [sys.executable, "-c", PROGRAM, str(folder), text, *flags]
            child = pexpect.spawn(
                "sh",
                ["-c", 'exec "$@" > "$0"', str(stdout), *command],
                cwd=Path(__file__).parents[2],
                env={**os.environ, **env},
                encoding="utf-8",
                timeout=120,
            )
            return Terminal(stack.enter_context(child), folder)

        yield start


def test_a_paste_is_one_message_and_lines_can_be_edited(terminal):
    user = terminal()
    user.type("\x1b[200~/reset\r\r\tcafé\rlast\r\x1b[201~", then="last")
    user.enter("and typed\r")
    user.enter("not marked\r\n\r\n\tas a paste\r")
    user.type("one\\\r", then="...")
    user.enter("two\x1b\rthree\r")
    user.enter(f"wold{LEFT}{LEFT}r{CTRL_A}hello \r")
    user.enter(f"never sent{CTRL_C}sent\r")
    assert user.leave() == [
        "/reset\n\n\tcafé\nlast\nand typed",
        "not marked\n\n\tas a paste",
        "one\ntwo\nthree",
        "hello world",
        "sent",
    ]


def test_history_outlasts_a_chat_unless_it_is_switched_off(terminal, tmp_path):
    user = terminal()
    user.enter("pears\rand plums\r")
    user.enter("figs\r")
    user.leave()
    history = tmp_path / "home" / "chat-history"
    assert history.stat().st_mode & 0o077 == 0

    user = terminal()
    user.child.expect_exact(">>>")
    user.type("x", then="x")  # by now the history has been read
    user.type(f"{CTRL_R}pea", then="plums")
    user.enter("\r\r")
    assert user.leave() == ["pears\nand plums"]

    before, user = history.read_bytes(), terminal("--no-history")
    user.enter("secret\r")
    user.type("x", then="x")
    user.enter(f"{UP}{UP}{UP}!\r")
    assert user.leave() == ["secret", "secret!"] and history.read_bytes() == before


def test_an_unknown_command_gets_the_list(terminal, tmp_path):
    (tmp_path / "home").write_text("no folder, so the history cannot be kept")
    user = terminal()
    assert "history ends with this chat" in user.child.before
    shown = user.enter("/rest\r")
    assert "did you mean /reset?" in shown and "/adapter [NAME]" in shown and "/exit" in shown
    assert "takes nothing after it" in user.enter("/reset all\r")
    user.enter("/etc/hosts is empty\r")
    assert user.leave(" /no_think hi\r/exit\r") == ["/etc/hosts is empty", "/no_think hi"]


def test_ctrl_c_stops_a_reply_and_keeps_what_was_said(terminal):
    user = terminal(text=f"Half#{PAUSE} and the rest")
    user.type("go\r", then="#")
    assert "stopped" in user.enter(CTRL_C)
    user.child.kill(signal.SIGUSR1)
    user.type("on\r", then="#")
    user.child.kill(signal.SIGUSR1)
    assert "and the rest" in user.enter("")
    user.leave(CTRL_C, status=130)
    assert user.prompts[-1] == "user: go\nassistant: Half#\nuser: on\nassistant:"


def test_reasoning_is_dim_and_escape_codes_are_harmless(terminal):
    user = terminal(text=f"<think>{HOSTILE}</think>{HOSTILE}")
    before, *runs = user.enter("go\r").split(DIM)
    dim, plain = ("".join(parts) for parts in zip(*(r.split(NORMAL) for r in runs), strict=True))
    harmless = "a␛]52;c;aGk=␇␛[2J\\x9b1m␍b"
    assert dim == harmless and harmless in plain and "52;c" not in before
    user.leave()


def test_redirected_output_holds_exactly_the_answers(terminal, tmp_path):
    user = terminal(text=f"<think>Hmm</think>{HOSTILE}", stdout=tmp_path / "out", NO_COLOR="1")
    shown = user.enter("go\r")
    user.leave()
    assert "Hmm" in shown and DIM not in shown
    assert (tmp_path / "out").read_bytes() == f"{HOSTILE}\n".encode()


def test_piped_lines_all_reach_the_model(tmp_path, monkeypatch, capsys):
    talker = Talker(tmp_path)
    monkeypatch.setattr(chat, "open_llm", lambda args: talker.llm)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n /reset\n/no_think two\n"))
    assert main(["chat", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert out == "Hello.\n" * 2 and "unknown command /no_think" in err and "/adapter" in err
    assert talker.prompts == ["user: one\nassistant:", "user: /no_think two\nassistant:"]


def test_an_adapter_stands_for_its_base_model(tiny_llama, tmp_path, monkeypatch, capsys):
    adapter = tiny_adapter(tiny_llama, tmp_path / "sql")
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n/reset\n/adapter\nhi\n"))
    assert main(["chat", str(adapter), "--threads=1", "--max-tokens=6"]) == 0
    with LLM(tiny_llama, threads=1, adapters={"sql": adapter}) as llm:
        asked = [{"role": "user", "content": "hi"}], Sampling(max_tokens=6)
        tuned, base = llm.chat(*asked, "sql").text, llm.chat(*asked).text
    assert tuned != base and capsys.readouterr().out == f"{tuned}\n{base}\n"
