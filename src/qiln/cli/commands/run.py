"""`qiln run`: answers one prompt as a stream, or a file of them."""

import os
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from qiln.chat import Chat
from qiln.chat.conversation import as_prompt, can_chat
from qiln.chat.history import user_message
from qiln.cli.batches import Printer, add_file_flags, answer_items, open_batch, run_openai_batch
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
    utf8,
    write_utf8,
)
from qiln.cli.streams import has_unread_input
from qiln.cli.terminal import print_text
from qiln.errors import OptionError, QilnError
from qiln.progress import notice, warn

_NEED_A_FILE = (
    "output", "prompts_format", "prompt_template", "adapter_column", "image_column", "ray",
    "sheet",
)  # fmt: skip
_NEED_JSON = ("logprobs", "top_logprobs", "prompt_logprobs")


def add_arguments(parser: ArgumentParser) -> None:
    files = parser.add_argument_group("input and output")
    add_reply_flags(parser)
    add_conversation_flags(parser)
    add_model_flags(parser)
    parser.add_argument(
        "prompt", nargs="?", type=utf8, metavar="PROMPT", help="default: all of standard input"
    )
    add = files.add_argument
    add("--stdin", action="store_true", help="put standard input after PROMPT and a blank line")
    add_image_flag(add, "to show with PROMPT")
    add_file_flags(add)
    add(
        "--image-column",
        type=utf8,
        metavar="NAME",
        help="the column with each row's picture: its path from the table's folder",
    )
    add("--raw", action="store_true", help="do not apply the model's chat template")
    add("--json", action="store_true", help="print each result as a JSON object on one line")
    add("--logprobs", type=int, metavar="N", help="score each token, and N alternatives to it")
    add("--top-logprobs", type=int, metavar="N", help="the same, under OpenAI's name")
    add("--prompt-logprobs", type=int, metavar="N", help="the same for the prompt's tokens")
    parser.epilog = 'example: qiln run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"'


def run(args: Namespace) -> int:
    _check_flags(args)
    read_schema_file(args)
    write_utf8()
    put_base_in_place(args)
    status = _run_one(args) if args.prompts_file is None else _run_file(args)
    # Only now, so that a slow program before the pipe has had time to write.
    if has_unread_input():
        fix = "--stdin joins it to PROMPT" if args.prompt else "--prompts-file - reads it"
        warn(f"the text on standard input was not used; {fix}")
    return status


def _run_one(args: Namespace) -> int:
    sampling_from(args)
    adapter, text = chosen_adapter(args), _only_prompt(args)
    given = [user_message(text, read_pictures(args.image))] if args.image else text
    with open_llm(args) as llm:
        has_template = can_chat(llm.tokenizer_for(adapter))
        prompt = as_prompt(given, args.raw, args.system, has_template, chat_options(args))
        generation = llm.submit(prompt, sampling_from(args, llm), adapter, stream=not args.json)
        if args.json:
            from qiln.batch.records import json_line, result_fields

            print(json_line(result_fields(generation.result())).decode(), end="", flush=True)
        elif isinstance(prompt, Chat):
            show_reply(generation)
            print(flush=True)
        else:
            for piece in generation:
                print_text(piece.text + ("\n" if piece.result else ""), sys.stdout)
        notice(figures(generation.result()))
    return 0


def _run_file(args: Namespace) -> int:
    from qiln.batch.running import answer_in_order

    greedy = sampling_from(args)
    with open_batch(args) as batch:
        if batch.file.format == "openai":
            return run_openai_batch(args, batch)
        # The digests cover the sampling, so the model's own must be known before they are checked.
        sampling = sampling_from(args, batch.llm() if args.recommended_sampling else None)
        items = batch.remaining_prompts(
            args.system, sampling=sampling, raw=args.raw, chat=chat_options(args), greedy=greedy
        )
        printer = Printer(batch, on_ray=bool(args.ray))
        if not args.json:
            printer.line = _answer_line
        answer = partial(answer_in_order, system=args.system, needs_sight=batch.has_pictures)
        outcomes = answer_items(batch, items, answer, args.ray)
        tokens = sum(len(result.token_ids) for result in printer.results(outcomes, "prompts"))
        notice(
            f"{printer.done} answered, {printer.failed} failed; {tokens} tokens in "
            f"{printer.seconds:.1f} s ({tokens / printer.seconds:.0f} tokens/s)"
        )
        return printer.status


def _answer_line(item: object, outcome: Any) -> bytes:
    """Without the reasoning. Calls are shown as the model wrote them."""
    if isinstance(outcome, QilnError):
        return b"\n"
    is_whole = outcome.tool_calls or outcome.reasoning is None
    return f"{outcome.text if is_whole else outcome.content or ''}\n".encode()


def _check_flags(args: Namespace) -> None:
    def refuse(names: tuple[str, ...], need: str) -> None:
        for name in names:
            if getattr(args, name) is not None:
                raise OptionError(f"--{name.replace('_', '-')} needs {need}")

    if args.prompt is not None:
        if args.prompts_file is not None:
            raise OptionError("give a PROMPT or --prompts-file, not both")
        if not args.stdin:
            refuse(("encoding",), "a prompts file, or a prompt on standard input")
    if args.stdin and args.prompts_file is not None:
        raise OptionError("--stdin is for one prompt; for many, use --prompts-file -")
    if args.prompts_file is None:
        refuse(_NEED_A_FILE, "--prompts-file")
    if not args.json and not args.output:
        refuse(_NEED_JSON, "--json or --output")
    if args.ray is not None and args.recommended_sampling:
        raise OptionError("--recommended-sampling does not work with --ray; give its values")
    if args.raw:
        refuse(("system", "image", "image_column"), "the chat template, which --raw leaves out")
    if args.prompts_file is not None:
        refuse(("image",), "one PROMPT; for a file of prompts, give --image-column")


def _only_prompt(args: Namespace) -> str:
    text = args.prompt
    if args.stdin or (text is None and not os.isatty(0)):
        from qiln.batch.prompts import open_lines

        text = "\n\n".join(filter(None, [text, open_lines("-", args.encoding).whole()]))
    if not text and not args.image:
        raise OptionError("the prompt is empty; give a PROMPT, pipe one in, or use --prompts-file")
    return text or ""
