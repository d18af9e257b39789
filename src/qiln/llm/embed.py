"""Embedding: a vector for each text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from qiln.engine.results import Result
from qiln.errors import RequestError
from qiln.inputs import whole_number
from qiln.llm.pooled import PooledJob, Pooler
from qiln.runner import Floats


class EmbedJob(PooledJob):
    task = "embed"
    takes_pairs = False

    def __init__(
        self,
        pooler: Pooler,
        texts: Any,
        adapters: Any = None,
        *,
        dimensions: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(pooler, texts, adapters, **settings)
        width, self._pooling = pooler.info.main.width, pooler.info.pooling
        self._width = min(width, self._pooling.dimensions or width)
        if dimensions is not None:
            self._width = whole_number("dimensions", dimensions, RequestError, 1, self._width)
        # The model's own `dimensions` only cuts a vector, as in sentence-transformers.
        self._renormalises = self._pooling.normalized and dimensions not in (None, width)

    def row(self, result: Result) -> Floats:
        row = super().row(result)[: self._width]
        return row / max(np.linalg.norm(row), np.float32(1e-12)) if self._renormalises else row

    def matrix(self, rows: Iterable[Floats]) -> Floats:
        return np.fromiter(rows, np.dtype((np.float32, (self._width,))), len(self))
