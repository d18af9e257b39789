"""Runs samples through a model that is still being compiled: its packed or its float weights.

For the floats, the native step runs as usual, but over proxies that hand every product back to
Python, which reads the lazy weights a slab at a time. So no second copy of the model is made.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from qiln import _native
from qiln.graph import ops
from qiln.info import GraphInfo, ModelInfo
from qiln.options import Options
from qiln.prompt import Made, Prompt, Source
from qiln.runner import Chunk, Floats, Limits, StepResult
from qiln.store.artifacts import Package
from qiln.targets.cpu import program
from qiln.targets.cpu.compile.compiler import compile_model
from qiln.targets.cpu.run.loader import AddMatrix, add_stored_matrix
from qiln.targets.cpu.run.runner import CpuRunner
from qiln.tensor import Tensor

Multiply = Callable[[Tensor, Floats], Floats]  # x @ weight.T
TileRows = Mapping[Source, Made]


@dataclass(frozen=True)
class Trial:
    folder: Path
    info: ModelInfo
    threads: int
    add_matrix: AddMatrix = add_stored_matrix
    kv: str = "float32"

    def see(self, tiles: Sequence[Source]) -> TileRows:
        """What the tower or the encoder makes of each."""
        if not tiles:
            return {}
        graph = self.info.graph(tiles[0].graph)
        if "memory" in graph.outputs:
            made = self._run(graph, [tile.chunk(1) for tile in tiles]).sources
            return dict(zip(tiles, made, strict=True))
        pools = graph.result == "pooled"
        chunks = [tile.chunk(1 if pools else tile.length // graph.merge) for tile in tiles]
        return dict(zip(tiles, self.step(graph, chunks), strict=True))

    def step(self, graph: GraphInfo, chunks: Sequence[Chunk]) -> list[Floats]:
        """Each chunk is a whole sequence, and is given its memory here. Returns each one's rows."""
        rows = self._run(graph, chunks).outputs[graph.result]
        return np.split(rows, np.cumsum([chunk.wanted for chunk in chunks[:-1]], dtype=int))

    def _run(self, graph: GraphInfo, chunks: Sequence[Chunk]) -> StepResult:
        longest = max(len(chunk.tokens) for chunk in chunks)
        options = Options(
            weights="q8",  # only the matrices' own formats count
            kv=self.kv,
            ctx_len=longest,
            max_batch=len(chunks),
            prefill_chunk=len(chunks) * longest,
            threads=self.threads,
        )
        package = Package(self.folder, "", self.info, options, {})
        with contextlib.closing(CpuRunner(package, graph, options, self.add_matrix)) as runner:
            return runner.step(list(_with_memory(runner.limits, chunks)))


def chunk_of(prompt: Prompt, rows: TileRows, wanted: int) -> Chunk:
    return prompt.complete(Chunk(prompt.tokens, 0, [], wanted=wanted), rows)


def _with_memory(limits: Limits, chunks: Sequence[Chunk]) -> Iterator[Chunk]:
    each = -(-limits.ctx_len // limits.page_size)
    for index, chunk in enumerate(chunks):
        pages = [] if limits.whole_inputs else list(range(index * each, (index + 1) * each))
        yield replace(chunk, pages=pages, states=(index, index) if limits.state_slots else None)


def _ngram_rows(graph: ops.BlockGraph, prompts: Sequence[Prompt]) -> Iterator[tuple[str, set[int]]]:
    """What the prompts read of each shard."""
    for op in graph.ops:
        if isinstance(op, ops.EmbedNgrams):
            rows = np.array([row for prompt in prompts for row in op.rows_for(prompt.tokens)])
            for table in (shard.table for shard in op.shards):
                yield table.name, set(rows[(rows >= 0) & (rows < table.shape[0])].tolist())
                rows -= table.shape[0]


class FloatModel:
    """It can run these prompts' tokens. `folder` gets its program, and its small tensors."""

    def __init__(self, model: ops.BlockModel, prompts: Sequence[Prompt], folder: Path) -> None:
        lookups = (op for each in model.ops.values() for op in each if isinstance(op, ops.Embed))
        self._tokens = {op.masked_token for op in lookups if op.masked_token is not None}
        for prompt in prompts:
            self._tokens.update(prompt.tokens, prompt.text_ids)
        self._ngram_rows = dict(_ngram_rows(model.graph(), prompts))
        self._info, self._folder = model.info, folder
        self._uses: list[tuple[Tensor, str]] = []
        compile_model(model, "norms", folder, lambda *_: self)

    def trial(self, multiply: Multiply) -> Trial:
        # One thread, since the others would spin while Python's workers multiply.
        return Trial(self._folder, self._info, 1, partial(self._add_proxy, multiply))

    def pack(self, tensor: Tensor, role: str) -> program.Fields:
        """For the compiler, in place of `Matrices`."""
        self._uses.append((tensor, role))
        return {"proxy": len(self._uses) - 1}

    def _add_proxy(
        self, multiply: Multiply, built: _native.Program, fields: program.Fields
    ) -> None:
        tensor, role = self._uses[fields["proxy"]]
        wanted = {"embedding": self._tokens, "positions": range(tensor.shape[0])}.get(role, ())
        wanted = self._ngram_rows.get(tensor.name, wanted)
        read = tensor.row_reader() if wanted else None
        rows = {i: read(slice(i, i + 1))[0].astype(np.float32) for i in wanted if read}
        outputs, inputs = tensor.shape
        _native.add_proxy(built, outputs, inputs, partial(multiply, tensor), rows)
