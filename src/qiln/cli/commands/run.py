"""`qiln run`: answers one prompt as a stream, or a file of them."""

import os
import sys
from argparse import ArgumentParser, Namespace

from qiln.batch.entry import Entry
from qiln.chat import Chat
from qiln.chat.conversation import can_chat
from qiln.cli.adapter_as_model import put_base_in_place
from qiln.cli.batch_flags import add_file_flags
from qiln.cli.flags import add_model_flags, open_llm
from qiln.cli.replies import (
    add_conversation_flags,
    add_reply_flags,
    chat_options,
    chosen_adapter,
    figures,
    read_schema_file,
    sampling_from,
    show_reply,
    utf8,
    write_utf8,
)
from qiln.cli.streams import has_unread_input
from qiln.cli.terminal import print_text
from qiln.errors import OptionError
from qiln.progress import notice

_NEED_A_FILE = ("output", "prompts_format", "prompt_template", "adapter_column", "ray")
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
    add_file_flags(add)
    add("--raw", action="store_true", help="do not apply the model's chat template")
    add("--json", action="store_true", help="print each result as a JSON object on one line")
    add("--logprobs", type=int, metavar="N", help="score each token, and N alternatives to it")
    add("--top-logprobs", type=int, metavar="N", help="the same, under OpenAI's name")
    add("--prompt-logprobs", type=int, metavar="N", help="the same for the prompt's tokens")
    add("--ray", metavar="ADDRESS", help="share the prompts file out over a Ray cluster")
    parser.epilog = 'example: qiln run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"'


def run(args: Namespace) -> int:
    _check_flags(args)
    read_schema_file(args)
    write_utf8()
    put_base_in_place(args)
    if args.prompts_file is None:
        status = _run_one(args)
    else:
        from qiln.cli.run_batch import run_file

        status = run_file(args)
    # Only now, so that a slow program before the pipe has had time to write.
    if has_unread_input():
        fix = "--stdin joins it to PROMPT" if args.prompt else "--prompts-file - reads it"
        notice(f"the text on standard input was not used; {fix}")
    return status


def _run_one(args: Namespace) -> int:
    sampling, adapter = sampling_from(args), chosen_adapter(args)
    entry = Entry(1, _only_prompt(args), sampling, adapter, args.raw, chat=chat_options(args))
    with open_llm(args) as llm:
        prompt = entry.as_prompt(args.system, can_chat(llm.tokenizer_for(adapter)))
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
    if args.raw and args.system is not None:
        raise OptionError("--system needs the chat template, which --raw leaves out")


def _only_prompt(args: Namespace) -> str:
    text = args.prompt
    if args.stdin or (text is None and not os.isatty(0)):
        from qiln.batch.prompts import open_lines

        text = "\n\n".join(filter(None, [text, open_lines("-", args.encoding).whole()]))
    if not text:
        raise OptionError("the prompt is empty; give a PROMPT, pipe one in, or use --prompts-file")
    return str(text)
