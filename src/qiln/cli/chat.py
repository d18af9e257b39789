"""`qiln chat`: a conversation in the terminal. The prefix cache carries KV from turn to turn."""

import io
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qiln.chat.conversation import Chat, can_chat, prepare_turn
from qiln.cli.adapter_as_model import put_base_in_place
from qiln.cli.flags import add_model_flags, open_llm
from qiln.cli.replies import (
    add_conversation_flags,
    add_reply_flags,
    chat_options,
    chosen_adapter,
    figures,
    sampling_from,
    show_reply,
    write_utf8,
)
from qiln.engine.sampling import Sampling
from qiln.errors import AdapterError, RequestError, UnsupportedError
from qiln.progress import notice

if TYPE_CHECKING:
    from qiln.llm import LLM

_HELP = (
    "/reset starts again, /adapter [NAME] switches adapter, /exit or Ctrl-D leaves. "
    "Ctrl-C stops a reply, and \\ at the end of a line continues it."
)
_REPLY_SHARE = 4  # old turns make way until a quarter of the context is free for the reply


def add_arguments(parser: ArgumentParser) -> None:
    add_reply_flags(parser)
    add_conversation_flags(parser)
    add_model_flags(parser)
    parser.epilog = f"{_HELP} Example: qiln chat HuggingFaceTB/SmolLM2-360M-Instruct"


def run(args: Namespace) -> int:
    sampling_from(args)
    put_base_in_place(args)
    adapter = chosen_adapter(args)
    write_utf8()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    with open_llm(args) as llm:
        conversation = _Conversation(
            llm, sampling_from(args, llm), adapter, args.system, chat_options(args)
        )
        if sys.stdin.isatty():
            with suppress(ImportError):
                import_module("readline")  # gives `input` line editing and history
            notice(_HELP)
        while (text := _read_message()) not in (None, "/exit", "/quit"):
            try:
                conversation.handle(text or "")
            except (RequestError, AdapterError) as error:
                print(f"qiln: error: {error}", file=sys.stderr)
    return 0


def _read_message() -> str | None:
    """None at the end of the input."""
    lines: list[str] = []
    with suppress(EOFError):
        while not lines or lines[-1].endswith("\\"):
            lines.append(input(("... " if lines else ">>> ") if sys.stdin.isatty() else ""))
    text = "\n".join(line.removesuffix("\\") for line in lines)
    return text.removeprefix("\ufeff").strip() if lines else None


class _Conversation:
    def __init__(
        self,
        llm: "LLM",
        sampling: Sampling,
        adapter: str | None,
        system: str | None,
        options: dict[str, Any],
    ) -> None:
        if not can_chat(llm.tokenizer_for(adapter)):
            raise UnsupportedError(
                f"{llm.info.name} has no chat template; use `qiln run`, or an instruct model"
            )
        llm.check([0], replace(sampling, reasoning_budget=None), adapter)
        self._llm, self._options = llm, options
        self._sampling, self._adapter = sampling, adapter
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def handle(self, text: str) -> None:
        command, _, argument = text.partition(" ")
        if text == "/reset":
            self._turns = []
        elif text == "/help":
            print(_HELP, file=sys.stderr)
        elif command == "/adapter":
            self._llm.check([0], adapter=argument.strip() or None)
            self._adapter = argument.strip() or None
        elif text:
            self._reply(text)

    def _reply(self, text: str) -> None:
        turns, prompt = self._fit([*self._turns, {"role": "user", "content": text}])
        generation = self._llm.submit(prompt, self._sampling, self._adapter, stream=True)
        if dropped := len(self._turns) + 1 - len(turns):
            notice(f"the context is full, so the oldest {dropped} messages are forgotten")
        said: list[str] = []
        result = None
        try:
            result = show_reply(generation, said)
        except KeyboardInterrupt:
            generation.cancel()
        print(flush=True)
        self._turns = [*turns, {"role": "assistant", "content": "".join(said)}]
        notice(figures(result) if result else "stopped")

    def _fit(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], Chat]:
        """The latest turns that leave room for a reply, and their prompt."""
        context = self._llm.ctx_len
        room = min(self._sampling.max_tokens or context, context // _REPLY_SHARE)
        limit = context - room
        tokenizer = self._llm.tokenizer_for(self._adapter)
        assert tokenizer is not None
        while True:
            prompt = Chat([*self._opening, *turns], **self._options)
            text = prepare_turn(prompt, tokenizer).prompt
            if len(turns) == 1 or len(tokenizer.encode(text, add_special=False)) <= limit:
                return turns, prompt
            # Forgetting loses the cached KV, so it is done in large bites, and seldom.
            turns, limit = turns[2:], context // 2
