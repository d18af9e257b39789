"""`qiln run`: answers one prompt as a stream, or a file of them."""

import os
from argparse import ArgumentParser, Namespace

from qiln.chat.conversation import can_chat, templated
from qiln.cli.flags import add_model_flags, open_llm
from qiln.cli.replies import (
    add_reply_flags,
    chosen_adapter,
    figures,
    sampling_from,
    utf8,
    write_utf8,
)
from qiln.errors import OptionError
from qiln.progress import notice

_NEED_A_FILE = ("output", "prompts_format", "ray")
_NEED_JSON = ("logprobs", "top_logprobs", "prompt_logprobs")


def add_arguments(parser: ArgumentParser) -> None:
    files = parser.add_argument_group("input and output")
    add_reply_flags(parser)
    add_model_flags(parser)
    parser.add_argument(
        "prompt", nargs="?", type=utf8, metavar="PROMPT", help="default: all of standard input"
    )
    add = files.add_argument
    add("--prompts-file", metavar="FILE", help="a prompt a line, or JSON Lines; - is stdin")
    add("--prompts-format", choices=("text", "jsonl"), help="default: told from the file")
    add("--encoding", metavar="NAME", help="of the input (default: UTF-8, or UTF-16 if it is)")
    add("--output", metavar="FILE", help="write JSON Lines here, carrying on where a run stopped")
    add("--raw", action="store_true", help="do not apply the model's chat template")
    add("--json", action="store_true", help="print each result as a JSON object on one line")
    add("--logprobs", type=int, metavar="N", help="score each token, and N alternatives to it")
    add("--top-logprobs", type=int, metavar="N", help="the same, under OpenAI's name")
    add("--prompt-logprobs", type=int, metavar="N", help="the same for the prompt's tokens")
    add("--ray", metavar="ADDRESS", help="share the prompts file out over a Ray cluster")
    parser.epilog = 'example: qiln run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"'


def run(args: Namespace) -> int:
    _check_flags(args)
    write_utf8()
    if args.prompts_file is not None:
        from qiln.cli.run_batch import run_file

        return run_file(args)
    sampling, adapter, text = sampling_from(args), chosen_adapter(args), _only_prompt(args)
    with open_llm(args) as llm:
        prompt = templated(text, args.raw, args.system, can_chat(llm.tokenizer))
        generation = llm.submit(prompt, sampling, adapter, stream=not args.json)
        if args.json:
            from qiln.batch.output import json_line, result_fields

            print(json_line(result_fields(generation.result())).decode(), end="", flush=True)
        else:
            for piece in generation:
                print(piece.text, end="\n" if piece.result else "", flush=True)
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
        refuse(("encoding",), "a prompts file, or a prompt on standard input")
    if args.prompts_file is None:
        refuse(_NEED_A_FILE, "--prompts-file")
    if not args.json and not args.output:
        refuse(_NEED_JSON, "--json or --output")
    if args.raw and args.system is not None:
        raise OptionError("--system needs the chat template, which --raw leaves out")


def _only_prompt(args: Namespace) -> str:
    text = args.prompt
    if text is None and not os.isatty(0):
        from qiln.batch.prompts import open_lines

        text = open_lines("-", args.encoding).whole()
    if not text:
        raise OptionError("the prompt is empty; give a PROMPT, pipe one in, or use --prompts-file")
    return str(text)
