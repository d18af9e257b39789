"""Compiles and pulls in a child process, which shares neither the GIL nor the heap with streams.

The child reads one line of JSON, and writes one for each line of its log and one for its result.
"""

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from qiln.errors import EngineError, QilnError
from qiln.progress import logger
from qiln.serve.models.offer import Offer

_NICENESS = 5  # loaded models get most of the cores, and yet a busy server ends a compile


class Compiler:
    """Runs one compile at a time, as each takes much memory. A pull does not hold them up."""

    def __init__(self) -> None:
        self._compiling, self._pulling = threading.Lock(), threading.Lock()
        self._children: set[subprocess.Popen[str]] = set()
        self._closed = False

    def compile(self, offer: Offer) -> tuple[str, dict[str, Any]]:
        """Its package's folder, and the arguments that suit it."""
        order = {"name": offer.name, "arguments": offer.arguments, "optional": [*offer.optional]}
        with self._compiling:
            result = self._run(order, lambda line: None)
        return result["folder"], result["arguments"]

    def pull(self, arguments: dict[str, Any], report: Callable[[str], None]) -> None:
        with self._pulling:
            self._run({"pull": arguments}, report)

    def close(self) -> None:
        self._closed = True
        for child in list(self._children):
            child.terminate()

    def _run(self, order: dict[str, Any], report: Callable[[str], None]) -> dict[str, Any]:
        # Unlike -m, this keeps the working folder's files from standing in for modules.
        start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import main; main()"
        with subprocess.Popen(
            [sys.executable, "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the server, which lets its requests finish
        ) as child:
            assert child.stdin and child.stdout
            self._children.add(child)
            try:
                if self._closed:
                    raise EngineError("the server is shutting down")
                print(json.dumps(order, default=os.fspath), file=child.stdin, flush=True)
                for line in child.stdout:
                    message: dict[str, Any] = json.loads(line)
                    if "error" in message:
                        raise QilnError(message["error"])
                    if "log" not in message:
                        return message
                    logger.log(message["level"], "%s", message["log"])
                    report(message["log"])
            finally:
                self._children.discard(child)
            status = child.wait()
        cause = "; the machine may be out of memory" if status == -9 else "; see the server's log"
        raise EngineError(f"compiling ended with status {status}{cause}")


def main() -> None:
    os.nice(_NICENESS)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints
    order = json.loads(sys.stdin.readline())

    def answer(**message: Any) -> None:
        answers.write(json.dumps(message) + "\n")
        answers.flush()

    def end_with_server() -> None:
        os.read(0, 1)
        os._exit(1)

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            answer(log=record.getMessage(), level=record.levelno)

    logger.handlers = [Relay()]
    threading.Thread(target=end_with_server, daemon=True).start()
    from qiln.llm import LLM
    from qiln.serve.models.loading import pull, with_suitable_options

    try:
        if "pull" in order:
            answer(source=pull(**order["pull"]).record.source)
            return
        arguments = order["arguments"]
        with with_suitable_options(order["name"], arguments, order["optional"], LLM) as llm:
            folder = str(llm.package.folder)
        answer(folder=folder, arguments=arguments)
    except QilnError as error:
        answer(error=str(error))
