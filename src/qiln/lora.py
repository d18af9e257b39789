"""An adapter, once it has been fitted to a model: nothing of PEFT is left in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from qiln.info import ModelInfo


@dataclass(frozen=True, eq=False)
class LoraPair:
    """Adds `scale * (x @ a.T) @ b.T`. For an embedding, x is the token's one-hot row."""

    a: NDArray[Any]  # [rank, inputs]; float32, float16 or bfloat16
    b: NDArray[Any]  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class OwnWeights:
    """What an adapter has at a site besides its factors. A row is an output, or a token."""

    size: int = 0  # how many rows the matrix has, if not as many as the base model's
    indices: NDArray[Any] | None = None  # of the rows that it replaces or adds
    rows: NDArray[Any] | None = None  # [indices, columns]
    magnitudes: NDArray[Any] | None = None  # DoRA: the length of each output's merged weights
    bias: NDArray[Any] | None = None  # in place of the base model's
    added_bias: NDArray[Any] | None = None
    gain: NDArray[Any] | None = None  # of a norm, with its offset added


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str  # of the weights, so equal adapters share the prefix cache
    pairs: Mapping[str, LoraPair]  # by site name
    own: Mapping[str, OwnWeights] = field(default_factory=dict)  # by site or norm name
    features: tuple[str, ...] = ()  # what `own` holds, in words for a refusal
    vocab_size: int | None = None  # if it is not the base model's
    labels: int | None = None  # if it has a classifier: a step then gives that many scores a row
    folder: Path | None = None  # which may hold a tokenizer; `tokenizer.adapted` reads the next two
    tokenizer: Any = None  # a Tokenizer, if its tokens or chat templates are not the base model's
    stop_ids: tuple[int, ...] | None = None  # in place of the base model's
    no_pictures: str = ""  # why its part for the tower was left out

    def by_graph(self, info: ModelInfo) -> tuple["Adapter", dict[str, "Adapter"]]:
        """Its part for the main graph, and those for the other graphs that it changes."""
        graph_of = {site.name: site.graph for site in info.sites}
        graph_of |= {norm.name: norm.graph for norm in info.norms}

        def part(graph: str | None, rest: Adapter) -> Adapter:
            pairs = {name: x for name, x in self.pairs.items() if graph_of.get(name) == graph}
            own = {name: x for name, x in self.own.items() if graph_of.get(name) == graph}
            return replace(rest, pairs=pairs, own=own)

        others = {graph for name in (*self.pairs, *self.own) if (graph := graph_of.get(name))}
        return part(None, self), {name: part(name, Adapter(self.digest, {})) for name in others}
