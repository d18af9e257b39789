"""Gives chunks the inputs that their spans call for, and runs the graphs that make the rows."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial

from qiln.engine.requests.request import Request, check_finite
from qiln.errors import CapacityError, QilnError, RequestError
from qiln.prompt import Source, Span
from qiln.runner import Chunk, Floats, Runner

GraphRunners = Callable[[str], Runner]  # by a graph's name


class SpanInputs:
    """A graph runs only when a chunk needs its rows, so not for a span that is cached."""

    def __init__(self, runners: GraphRunners | None) -> None:
        self._runners = runners
        self.rows: dict[tuple[Request, Source], Floats] = {}  # that later chunks will need

    def add_to(self, chunk: Chunk, request: Request) -> Chunk:
        end, rows_of = chunk.start + len(chunk.tokens), partial(self._rows_of, request)
        return replace(chunk, inputs=request.prompt.inputs(chunk.start, end, rows_of))

    def drop_unneeded(self, running: Container[Request]) -> None:
        """A request that was preempted may wait long, so its rows are made again."""
        self.rows = {
            (request, source): rows
            for (request, source), rows in self.rows.items()
            if request in running
            and any(x.source is source and request.cached < x.end for x in request.prompt.spans)
        }

    def _rows_of(self, request: Request, span: Span) -> Floats:
        assert span.source is not None
        if (request, span.source) not in self.rows:
            self.rows[request, span.source] = self._run(span.source)
        return self.rows[request, span.source]

    def _run(self, source: Source) -> Floats:
        assert self._runners is not None
        try:
            runner = self._runners(source.graph)
            wanted = source.length // runner.limits.merge
            chunk = Chunk([0] * source.length, 0, [], wanted=wanted, inputs=source.inputs())
            rows = runner.step([chunk]).outputs["hidden"]
        except QilnError:
            raise
        except Exception as error:  # it shares no memory with the other requests, which can go on
            kind = CapacityError if isinstance(error, MemoryError) else RequestError
            raise kind(f"the graph {source.graph!r} could not be run: {error!r}") from None
        check_finite(rows, f"rows of the graph {source.graph!r}")
        return rows
