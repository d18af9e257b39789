"""Embedding pictures: a vector for each, in the space of the model's texts."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import repeat
from typing import Any, cast

import numpy as np

from qiln.engine.generation import Generation
from qiln.engine.requests.intake import one_each
from qiln.engine.requests.pictures import source_of
from qiln.engine.requests.pooled import PooledResult, PooledSource
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.results import Result
from qiln.errors import EngineError, RequestError, UnsupportedError
from qiln.inputs import whole_number
from qiln.llm.pooled import Pooler, unit_length
from qiln.media.families import family_of
from qiln.media.pictures import open_picture
from qiln.media.tiles import Rows
from qiln.runner import Floats
from qiln.series import as_inputs, as_list


class PictureEmbedder:
    """Pictures are read as their turn comes, since only a few fit into memory."""

    def __init__(self, pooler: Pooler, *, dimensions: int | None = None, **others: Any) -> None:
        info = pooler.info
        if info.pictures is None or info.generates:
            why = f", as {info.no_pictures}" if info.no_pictures else "; CLIP and SigLIP models can"
            raise UnsupportedError(f"{info.name} cannot embed pictures{why}")
        for name, value in others.items():
            if name not in ("prompt", "prompt_name", "truncate") or value not in (None, False):
                raise RequestError(f"{name} is no setting for pictures; leave it out")
        self._pooler, self._width = pooler, info.main.width
        if dimensions is not None:
            self._width = whole_number("dimensions", dimensions, RequestError, 1, self._width)
        self._family, self._settings = family_of(info.pictures)

    def matrix(self, images: Any, adapters: Any, owner: object) -> Floats:
        # A batch is one picture, which is all that the tower takes at a time.
        feed = self._pooler.requests.feed(self._inputs(images, adapters), owner, batch=1)
        with closing(feed) as generations:
            rows = (self.row(each.result()) for each in generations)
            return np.fromiter(rows, np.dtype((np.float32, (self._width,))))

    def submit(self, image: Any, adapter: str | None, owner: object) -> Generation:
        """For a caller that keeps its own count."""
        given = self._input(image, self._pooler.adapter_for("embed", adapter))
        return self._pooler.requests.submit([given], owner, list[Generation]())[0]

    def row(self, result: Result) -> Floats:
        vector = cast(PooledResult, result).vector
        if vector is None:
            raise EngineError("the request was cancelled")
        if self._width == len(vector):
            return vector
        return unit_length(vector[: self._width])

    def _inputs(self, images: Any, adapters: Any) -> Iterator[PooledSource]:
        alone = str | bytes | bytearray | memoryview
        if isinstance(images, alone) or not isinstance(images, Iterable):
            images = [images]
        images, adapters = as_inputs("images", images), as_list(adapters)
        loaded: Iterable[LoadedAdapter | None]
        if isinstance(adapters, list | tuple):
            images = list(images)
            names = one_each("adapters", adapters, len(images))
            loaded = [self._pooler.adapter_for("embed", name) for name in names]
        else:
            loaded = repeat(self._pooler.adapter_for("embed", adapters))
        for index, (image, adapter) in enumerate(zip(images, loaded, strict=False)):
            try:
                given = self._input(image, adapter)
            except RequestError as error:
                raise RequestError(f"images[{index}]: {error}") from None
            yield given

    def _input(self, image: Any, adapter: LoadedAdapter | None) -> PooledSource:
        sight = self._pooler.requests.intake_for(None).sight
        (rows,) = self._family.arrange(open_picture(image), self._settings, sight.most_pixels)
        assert isinstance(rows, Rows)
        return PooledSource(source_of(rows.tile), adapter)
