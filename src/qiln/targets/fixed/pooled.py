"""Runs an embedder or classifier: whole texts, padded on the right to one fixed shape."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qiln.errors import RequestError
from qiln.info import ModelInfo
from qiln.runner import Chunk, Floats
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.window import WindowRunner


class PooledRunner(WindowRunner):
    def __init__(self, session: Session, info: ModelInfo) -> None:
        super().__init__(session)
        self.limits = replace(
            self.limits,
            vocab_size=info.vocab_size,
            pooled_width=info.pooled_width,
            whole_inputs=True,
        )

    def step(self, chunks: Sequence[Chunk]) -> Floats:
        if any(chunk.start for chunk in chunks):
            raise RequestError("this model takes each text whole")
        self._check([replace(chunk, pages=[row]) for row, chunk in enumerate(chunks)])
        signature = self.session.signature
        inputs = {name: np.zeros(signature.dims(name), np.int64) for name in signature.feeds}
        inputs["attention_mask"][:, 0] = 1  # an idle row is one token long
        for row, chunk in enumerate(chunks):
            length = len(chunk.tokens)
            inputs["input_ids"][row, :length] = chunk.tokens
            inputs["attention_mask"][row, :length] = 1
            if chunk.second_segment is not None:
                inputs["token_type_ids"][row, chunk.second_segment : length] = 1
            for name, value in (("pool_from", chunk.pool_from), ("lora_ids", chunk.adapter)):
                if value:
                    inputs[name][row] = value
        result = self.session.run(inputs, [signature.result])[signature.result].astype(np.float32)
        if result.ndim == 2:
            return result[: len(chunks)]
        ends = [len(chunk.tokens) for chunk in chunks]  # with no pooling, a row for each token
        return np.concatenate(
            [result[row, end - chunks[row].logits : end] for row, end in enumerate(ends)]
        )
