"""An adapter, once it has been fitted to a model: nothing of PEFT is left in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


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


@dataclass(frozen=True)
class NormSite:
    """A norm whose weight or bias an adapter can replace."""

    name: str  # `Norm.out`
    module: str
    size: int
    offset: float = 0.0  # its gain is its weight plus this
    graph: str | None = None  # None: the main one


@dataclass(frozen=True)
class Site:
    """A projection or embedding that an adapter can change, and its place in the checkpoint.

    A fused module (such as GPT-2's `c_attn`) has several sites, each with some of its rows.
    """

    name: str  # `Projection.site` or `Embed.site`
    module: str  # the transformers module's full path, such as "model.layers.0.self_attn.q_proj"
    inputs: int  # the vocabulary, for an embedding
    module_outputs: int
    rows: tuple[tuple[int, int], ...]  # [start, stop) runs of the module's outputs, in our order
    embedding: bool = False
    # Of the base weight, for the embedding and the head: PEFT often saves an unchanged copy.
    fingerprint: str = ""
    graph: str | None = None  # None: the main one
    transposed: bool = False  # its product runs backwards, from the rows to the module's inputs

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and inputs of its product."""
        rows = sum(stop - start for start, stop in self.rows)
        return (self.inputs, rows) if self.transposed else (rows, self.inputs)
