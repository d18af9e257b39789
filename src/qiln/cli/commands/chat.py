"""`qiln chat`: a conversation in the terminal. The prefix cache carries KV from turn to turn."""

import io
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qiln.chat.conversation import Chat, can_chat
from qiln.chat.history import Turns, latest_that_fit, user_message
from qiln.cli.chat_commands import EXITS, KEYS, command_in, command_list, complaint, path_in
from qiln.cli.flags import add_model_flags, open_llm, put_base_in_place
from qiln.cli.replies import (
    add_conversation_flags,
    add_image_flag,
    add_reply_flags,
    chat_options,
    chosen_adapter,
    figures,
    read_pictures,
    read_schema_file,
    sampling_from,
    show_reply,
    write_utf8,
)
from qiln.cli.streams import print_error
from qiln.engine.requests.intake import PromptTooLong
from qiln.engine.sampling.settings import Sampling
from qiln.errors import AdapterError, RequestError, UnsupportedError
from qiln.progress import notice, warn

if TYPE_CHECKING:
    from qiln.llm import LLM


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-history", action="store_true", help="do not read or write the file of past messages"
    )
    add_image_flag(parser.add_argument, "to show with the first message")
    add_reply_flags(parser)
    add_conversation_flags(parser)
    add_model_flags(parser)
    parser.epilog = (
        f"/help lists the commands. {KEYS} Example: qiln chat HuggingFaceTB/SmolLM2-360M-Instruct"
    )


def run(args: Namespace) -> int:
    read_schema_file(args)
    sampling_from(args)
    put_base_in_place(args)
    adapter, pictures = chosen_adapter(args), read_pictures(args.image)
    write_utf8()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    with open_llm(args) as llm:
        conversation = _Conversation(
            llm, sampling_from(args, llm), adapter, args.system, chat_options(args)
        )
        conversation.show(pictures)
        read, is_typed = _read_piped, sys.stdin.isatty()
        if is_typed:
            from qiln.cli.line_editor import LineEditor

            read = LineEditor(keep_history=not args.no_history).read
            notice("/help lists the commands and keys, and Ctrl-D leaves")
        while (text := read()) is not None and text.strip() not in EXITS:
            try:
                _handle(conversation, text, is_typed)
            except (RequestError, AdapterError) as error:
                print_error(str(error))
        if conversation.pictures:
            notice("the last picture was not used, as no message came after it")
    return 0


def _read_piped() -> str | None:
    """None at the end of the input."""
    lines: list[str] = []
    with suppress(EOFError):
        while not lines or lines[-1].endswith("\\"):
            lines.append(input())
    text = "\n".join(line.removesuffix("\\") for line in lines)
    return text.removeprefix("\ufeff").strip() if lines else None


def _handle(conversation: "_Conversation", text: str, is_typed: bool) -> None:
    command, text = command_in(text), text.strip()
    word, _, argument = text.partition(" ")
    if text == "/reset":
        conversation.reset()
        if is_typed:
            notice("the conversation starts again")
    elif text == "/help":
        print(command_list(), KEYS, sep="\n", file=sys.stderr)
    elif word == "/adapter":
        conversation.switch(argument.strip() or None)
        if is_typed:
            notice(f"{argument.strip() or 'the base model'} answers from now on")
    elif word == "/image":
        if not argument:
            raise RequestError("give the picture's path, as in /image receipt.jpg")
        conversation.show(read_pictures([path_in(argument.strip())]))
        if is_typed:
            notice("the picture goes with the next message")
    elif command and is_typed:
        advice = "To send such a line to the model, put a space before it."
        print_error(f"{complaint(command)}\n{command_list()}\n{advice}")
    elif text:
        if command:  # a script counts on a reply to each line, and may mean Qwen's /no_think
            notice(f"{complaint(command)}\n{command_list()}\nThe line goes to the model.")
        conversation.reply(text)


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
        self._turns: Turns = []
        self.pictures: list[bytes] = []  # for the next message

    def reset(self) -> None:
        self._turns, self.pictures = [], []

    def show(self, pictures: list[bytes]) -> None:
        if pictures:  # the model may have no tower, or no room for them
            message = user_message("", [*self.pictures, *pictures])
            self._llm.check(self._chat([message]), adapter=self._adapter)
            self.pictures += pictures

    def switch(self, adapter: str | None) -> None:
        self._llm.check([0], adapter=adapter)
        self._adapter = adapter

    def reply(self, text: str) -> None:
        turns = [*self._turns, user_message(text, self.pictures)]
        turns = latest_that_fit(turns, self._length, self._llm.ctx_len, self._sampling.max_tokens)
        prompt = self._chat(turns)
        generation = self._llm.submit(prompt, self._sampling, self._adapter, stream=True)
        self.pictures = []
        if dropped := len(self._turns) + 1 - len(turns):
            warn(f"the context is full, so the oldest {dropped} messages are forgotten")
        said: list[str] = []
        result = None
        try:
            result = show_reply(generation, said)
        except KeyboardInterrupt:
            generation.cancel()
        print(flush=True)
        self._turns = [*turns, {"role": "assistant", "content": "".join(said)}]
        notice(figures(result) if result else "stopped")

    def _chat(self, turns: Turns) -> Chat:
        return Chat([*self._opening, *turns], **self._options)

    def _length(self, turns: Turns) -> int:
        try:
            return len(self._llm.check(self._chat(turns), adapter=self._adapter))
        except PromptTooLong:
            return self._llm.ctx_len + 1
