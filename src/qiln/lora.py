"""A LoRA adapter, once it has been fitted to a model: nothing of PEFT is left in it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class LoraPair:
    """Adds `scale * (x @ a.T) @ b.T`. For an embedding, x is the token's one-hot row."""

    a: NDArray[Any]  # [rank, inputs]; float32, float16 or bfloat16
    b: NDArray[Any]  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str  # of the content, so equal adapters share the prefix cache
    pairs: Mapping[str, LoraPair]  # by site name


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
    # Of the base weight, for the embedding and the head: PEFT saves a copy, which must be equal.
    fingerprint: str = ""
