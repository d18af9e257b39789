"""Whether a model can take a prompt's spans and source."""

from qiln.errors import RequestError, UnsupportedError
from qiln.info import ENCODER, ModelInfo
from qiln.prompt import Prompt, Source


def with_source(prompt: Prompt, info: ModelInfo, ctx_len: int) -> Prompt:
    """An encoder-decoder's prompt. A plain text is what its encoder reads."""
    if info.source is None:
        raise RequestError(f"{info.name} has no encoder, so its prompts can have no source")
    graph, source = info.graph(ENCODER), prompt.source
    if source is None:
        if "input_ids" not in graph.inputs:
            raise UnsupportedError(f"{info.name} takes recordings, not texts; use transcribe")
        if prompt.starts_reply:
            raise UnsupportedError(f"{info.name} takes a text, not a conversation; use generate")
        return Prompt(info.source.start, prompt.spans, True, Source.of_text(prompt.tokens))
    if source.graph != graph.name or not 0 < source.length <= (graph.length or ctx_len):
        raise RequestError(
            f"the source has {source.length} tokens for the graph {source.graph!r}, but "
            f"{info.name} takes up to {graph.length or ctx_len} for {graph.name!r}"
        )
    return prompt


def check_spans(prompt: Prompt, info: ModelInfo, longest_chunk: int) -> None:
    for span in prompt.spans:
        where, count = f"the span from token {span.start}", span.end - span.start
        if lacking := [name for name in span.inputs if name not in info.main.inputs]:
            raise RequestError(
                f"{where} needs the input {lacking[0]!r}, which the graph {info.main.name!r} of "
                f"{info.name} lacks; it has {', '.join(info.main.inputs)}"
            )
        if span.two_way and count > longest_chunk:
            raise RequestError(
                f"{where} attends both ways, so its {count} tokens must run in one step, which "
                f"holds {longest_chunk}; shorten it, or raise prefill_chunk"
            )
        if span.source is not None:
            _check_source(span.source, span.first_row + count, info, where)


def _check_source(source: Source, rows: int, info: ModelInfo, where: str) -> None:
    able = {
        graph.name: graph
        for graph in info.graphs
        if "input_ids" not in graph.inputs
        and not graph.generates
        and graph.outputs.get("hidden") == info.main.row_width
    }
    if source.graph not in able:
        raise RequestError(
            f"{where} names the graph {source.graph!r}, but the graphs of {info.name} that make "
            f"rows are: {', '.join(able) or 'none'}"
        )
    graph, count = able[source.graph], source.length
    if rows > count // graph.merge:
        raise RequestError(
            f"{where} needs {rows} rows, but its source gives {count // graph.merge}; "
            "give one row for each token"
        )
    if graph.length is not None and count > graph.length:
        raise RequestError(
            f"{where} has {count} rows, but the graph {graph.name!r} takes at most {graph.length}"
        )
