"""Embedding: a vector for each text."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from qiln.engine.requests.pooled import PooledInput
from qiln.engine.requests.request import LoadedAdapter
from qiln.errors import RequestError
from qiln.info import PoolingInfo
from qiln.inputs import whole_number
from qiln.llm.pooled import PooledJob, Pooler, unit_length
from qiln.prompt import Prompt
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
        self._dimensions, self._whole = dimensions, pooler.info.main.width
        if dimensions is not None:
            self._dimensions = whole_number("dimensions", dimensions, RequestError, 1, self._whole)
        super().__init__(pooler, texts, adapters, **settings)
        self._widths = {self._width(pooler.pooling_of(adapter)) for adapter in self._prompts}

    def matrix(self, rows: Iterable[Floats]) -> Floats:
        if len(self._widths) > 1:
            raise RequestError(
                "these adapters give vectors of different widths (truncate_dim); embed their texts "
                f"apart, or pass dimensions={min(self._widths)}"
            )
        width = min(self._widths, default=self._whole)
        return np.fromiter(rows, np.dtype((np.float32, (width,))), len(self))

    def _width(self, pooling: PoolingInfo) -> int:
        own = min(self._whole, pooling.dimensions or self._whole)
        return whole_number("dimensions", self._dimensions or own, RequestError, 1, own)

    def _input(self, prompt: Prompt, adapter: LoadedAdapter | None) -> PooledInput:
        given, pooling = super()._input(prompt, adapter), self._pooler.pooling_of(adapter)
        if not (self._dimensions or pooling.dimensions):
            return given
        # The model's own `dimensions` only cuts a vector, as in sentence-transformers.
        renormalises = pooling.normalized and self._dimensions not in (None, self._whole)
        width = self._width(pooling)

        def finish(rows: Floats) -> Floats:
            row = given.finish(rows)[:width]
            return unit_length(row) if renormalises else row

        return replace(given, finish=finish)
