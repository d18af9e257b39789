"""`qiln run` and `qiln embed` on one of OpenAI's batch files."""

from argparse import Namespace
from contextlib import ExitStack, closing
from functools import cache, partial
from importlib.util import find_spec
from time import perf_counter
from typing import Any

from qiln.batch.entry import Cells
from qiln.batch.formats import output_format
from qiln.batch.lines import MAX_LINE_CHARACTERS
from qiln.batch.openai import answer_requests, output_line, read_requests, write_responses
from qiln.batch.records import record
from qiln.cli.batch_files import Batch
from qiln.cli.flags import given, open_llm
from qiln.cli.replies import chosen_adapter
from qiln.cli.settings import settings_key
from qiln.engine.sampling.settings import SAMPLING_NAMES
from qiln.errors import OptionError, RequestError, UnsupportedError
from qiln.llm import LLM
from qiln.progress import notice
from qiln.store.digests import digest_of

# These flags fill in what a body leaves out. The others have no field of the same meaning.
_GENERATING = (
    "max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop",
    "ignore_eos", "repetition_penalty", "presence_penalty", "frequency_penalty",
)  # fmt: skip
_EMBEDDING = ("prompt", "prompt_name", "truncate", "dimensions")
_REFUSED = (
    *(name for name in SAMPLING_NAMES if name not in _GENERATING),
    "system", "raw", "reasoning_effort", "template_kwargs", "prompt_template", "adapter_column",
    "ray",
)  # fmt: skip
_LIMIT_NAMES = {
    "/v1/chat/completions": "max_completion_tokens",
    "/v1/responses": "max_output_tokens",
}
_BATCHES_AHEAD = 4
_ANY_NUMBER = 2**31


def run_openai_batch(args: Namespace, batch: Batch, opened: ExitStack) -> int:
    _check_flags(args)
    from qiln.serve.app import create_app
    from qiln.serve.settings import ServerSettings

    defaults, chat_format = (
        given(args, *_GENERATING, *_EMBEDDING),
        getattr(args, "chat_format", None),
    )
    adapter = None if args.use_adapter is None else chosen_adapter(args)
    batch.write = write_responses
    batch.printed = lambda item, outcome: output_line(record(item, outcome))
    # As in `qiln embed`, only the context decides what --truncate does to a text that was refused.
    deciding = {**defaults, "truncate": defaults.get("truncate") and args.ctx_len}
    items = batch.remaining(
        partial(read_requests, batch.file),
        lambda: digest_of(["openai", settings_key(args), deciding, adapter, chat_format]),
    )
    llm = opened.enter_context(open_llm(args))
    limits: dict[str, Any] = {"max_body_bytes": 12 * MAX_LINE_CHARACTERS, "max_queue": _ANY_NUMBER}
    settings = ServerSettings(
        served_model_name=str(args.model), max_stored_bytes=0, chat_format=chat_format, **limits
    )
    model_for = cache(partial(_model_for, llm, str(args.model), adapter))

    def prepare(url: str, body: Cells) -> Cells:
        body = {name: value for name, value in body.items() if value is not None}
        filled = {**defaults, **body}
        if "max_tokens" in defaults and "max_tokens" not in body and url in _LIMIT_NAMES:
            filled.setdefault(_LIMIT_NAMES[url], filled.pop("max_tokens"))
        if not isinstance(named := body.get("model"), str | None):
            raise RequestError("model must be a text")
        return {**filled, "model": model_for(named)}

    ahead, began = _BATCHES_AHEAD * llm.limits.max_chunks, perf_counter()
    outcomes = answer_requests(create_app(llm, settings), prepare, items, ahead, batch.hold)
    opened.enter_context(closing(outcomes))
    for _ in batch.deliver(outcomes, "requests"):
        pass
    notice(f"{batch.done} answered, {batch.failed} failed, in {perf_counter() - began:.1f} s")
    return 2 if batch.failed else 0


def _check_flags(args: Namespace) -> None:
    for name, value in given(args, *_REFUSED).items():
        if value is not False:
            flag = "choice" if name == "choices" else name.replace("_", "-")
            raise OptionError(
                f"--{flag} does not work with an OpenAI batch file, whose lines hold whole requests"
            )
    if args.output and output_format(args.output) != "jsonl":
        raise OptionError(
            "an OpenAI batch comes out in its own format; give --output a .jsonl file"
        )
    if find_spec("fastapi") is None:
        raise UnsupportedError("an OpenAI batch file needs the server: pip install 'qiln[serve]'")


def _model_for(llm: LLM, own: str, adapter: str | None, named: str | None) -> str:
    """A file that was made for OpenAI names one of its models."""
    if named in llm.adapters:
        return str(named)
    if named not in (None, own, llm.info.name):
        if llm.adapters and adapter is None:  # it may be a misspelt adapter
            raise RequestError(
                f"there is no model {named!r}; name {own} or one of {', '.join(llm.adapters)}, "
                "or choose one for all such lines with --use-adapter"
            )
        notice(f"requests for {named!r} are answered by {adapter or own}")
    return adapter or own
