"""Runs the cacheless graph, whose whole left-padded window is computed again for every token."""

from collections.abc import Sequence

import numpy as np

from qiln.errors import UnsupportedError
from qiln.info import ModelInfo
from qiln.runner import Chunk, Floats
from qiln.targets.fixed.runner import FixedRunner, SessionRunner
from qiln.targets.fixed.session import Session

_NO_CACHE = "a cacheless graph has no KV to read or write; export with kv_cache=True"


class WindowRunner(SessionRunner):
    """A slot holds a sequence's tokens, in place of its KV."""

    def __init__(self, session: Session) -> None:
        rows, window = session.signature.dims("input_ids")
        super().__init__(session, window, rows, rows * window)
        self._tokens = np.zeros((rows, window), np.int64)

    def _fill(self, chunks: Sequence[Chunk], logits: Floats) -> None:
        for chunk in chunks:
            end = chunk.start + len(chunk.tokens)
            self._tokens[chunk.pages[0], chunk.start : end] = chunk.tokens
        first_rows = np.cumsum([0, *(chunk.logits for chunk in chunks)])
        for turn in range(max((chunk.logits for chunk in chunks), default=0)):
            due = [index for index, chunk in enumerate(chunks) if chunk.logits > turn]
            result = self._run([chunks[index] for index in due], turn)
            logits[first_rows[due] + turn] = result[: len(due)]

    def _run(self, chunks: Sequence[Chunk], turn: int) -> Floats:
        ids, mask = np.zeros_like(self._tokens), np.zeros_like(self._tokens)
        adapters = np.zeros((len(ids), 1), np.int64)
        mask[:, -1] = 1  # an idle row is one token long
        for row, chunk in enumerate(chunks):
            length = chunk.start + len(chunk.tokens) - chunk.logits + turn + 1
            ids[row, -length:] = self._tokens[chunk.pages[0], :length]
            mask[row, -length:] = 1
            adapters[row] = chunk.adapter
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self._has_adapters:
            inputs["lora_ids"] = adapters
        return self.session.run(inputs)["logits"][:, -1]

    def read_kv(self, layer: int, pages: Sequence[int], length: int) -> tuple[Floats, Floats]:
        raise UnsupportedError(_NO_CACHE)

    def write_kv(self, layer: int, pages: Sequence[int], keys: Floats, values: Floats) -> None:
        raise UnsupportedError(_NO_CACHE)


def runner_for(session: Session, info: ModelInfo | None = None) -> FixedRunner | WindowRunner:
    if info is not None and info.pooled_width:
        from qiln.targets.fixed.pooled import PooledRunner

        return PooledRunner(session, info)
    return FixedRunner(session) if session.signature.states else WindowRunner(session)
