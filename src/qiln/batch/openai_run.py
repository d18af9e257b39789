"""Runs one of OpenAI's batch files, through a server that has the batch's model."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from qiln.batch.batch import Batch
from qiln.batch.embedding import deciding_settings
from qiln.batch.entry import Cells, Item
from qiln.batch.formats import output_format
from qiln.batch.lines import MAX_LINE_CHARACTERS
from qiln.batch.openai import answer_requests, output_line, read_requests, write_responses
from qiln.batch.records import Outcome, record
from qiln.batch.running import no_outcomes, require_sight
from qiln.errors import OptionError, RequestError, UnsupportedError
from qiln.llm import LLM
from qiln.progress import notice
from qiln.store.digests import digest_of
from qiln.wording import install_command

_LIMIT_NAMES = {
    "/v1/chat/completions": "max_completion_tokens",
    "/v1/responses": "max_output_tokens",
}
_BATCHES_AHEAD = 4
_ANY_NUMBER = 2**31


def answer_openai_batch(
    batch: Batch, defaults: Mapping[str, Any], chat_format: str | None
) -> Iterator[tuple[Item, Outcome]]:
    """`defaults` fill in what a request's body leaves out."""
    if batch.options.output and output_format(batch.options.output) != "jsonl":
        raise OptionError(
            "an OpenAI batch comes out in its own format; give --output a .jsonl file"
        )
    if find_spec("fastapi") is None:
        raise UnsupportedError(f"an OpenAI batch file needs the server: {install_command('serve')}")
    from qiln.serve.app import create_app
    from qiln.serve.settings import ServerSettings

    adapter = None if batch.options.use_adapter is None else batch.chosen_adapter()
    batch.write = write_responses
    batch.as_json = lambda item, outcome: output_line(record(item, outcome))
    deciding = [deciding_settings(batch, defaults), adapter, chat_format]
    items = batch.remaining(
        partial(read_requests, batch.file),
        lambda model: digest_of(["openai", model, *deciding]),
        all_random=True,  # the server samples by default, and each response has an id of its own
    )
    if batch.is_answered:
        return no_outcomes(items)
    if batch.has_pictures:
        require_sight(batch.llm())
    llm, name = batch.llm(), str(batch.llm_arguments["model"])
    limits: dict[str, Any] = {"max_body_bytes": 12 * MAX_LINE_CHARACTERS, "max_queue": _ANY_NUMBER}
    settings = ServerSettings(
        served_model_name=name, max_stored_bytes=0, chat_format=chat_format, **limits
    )
    model_for = cache(partial(_model_for, llm, name, adapter))

    def prepare(url: str, body: Cells) -> Cells:
        body = {name: value for name, value in body.items() if value is not None}
        filled = {**defaults, **body}
        if "max_tokens" in defaults and "max_tokens" not in body and url in _LIMIT_NAMES:
            filled.setdefault(_LIMIT_NAMES[url], filled.pop("max_tokens"))
        if not isinstance(named := body.get("model"), str | None):
            raise RequestError("model must be a text")
        return {**filled, "model": model_for(named)}

    ahead = _BATCHES_AHEAD * llm.limits.max_chunks
    outcomes = answer_requests(create_app(llm, settings), prepare, items, ahead, batch.save_early)
    return batch.opened.enter_context(closing(outcomes))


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
