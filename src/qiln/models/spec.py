"""A decoder, described by mechanism and layer by layer. No family name or raw config is left."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "layer"]
    eps: float
    gain: bool = True
    bias: bool = False
    gain_offset: float = 0.0  # added to the stored gain


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # one per pair of rotated columns
    scale: float = 1.0  # of cos and sin
    interleaved: bool = False
    long_frequencies: tuple[float, ...] | None = None  # for a context of more than `long_beyond`
    long_beyond: int = 0
    max_context: int | None = None  # beyond this, frequencies would follow the current length


@dataclass(frozen=True)
class AlibiSpec:
    slopes: tuple[float, ...]
    gain: float = 1.0
    bfloat16: bool = False  # the bias is rounded as it was in training


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    qkv_clip: float | None = None
    qk_norm: NormSpec | None = None
    qk_norm_per_head: bool = True  # else over all heads at once
    rope: RopeSpec | None = None
    alibi: AlibiSpec | None = None
    window: int | None = None  # a query sees this many keys, its own included
    soft_cap: float | None = None


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool
    bias: bool = False


@dataclass(frozen=True)
class ExpertsSpec:
    """Gated MLPs without biases, of which a router picks `top_k` for each token."""

    width: int
    activation: Activation
    count: int
    top_k: int
    renormalize: bool


@dataclass(frozen=True)
class BranchNorms:
    """Where the norms stand in x = on_sum(x + on_output(branch(on_input(x))))."""

    on_input: NormSpec | None = None
    on_output: NormSpec | None = None
    on_sum: NormSpec | None = None


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | ExpertsSpec
    attention_norms: BranchNorms
    mlp_norms: BranchNorms
    # The MLP reads the layer's input, through attention's norm if it has none of its own.
    parallel: bool = False
    residual_scale: float = 1.0


@dataclass(frozen=True)
class EmbeddingSpec:
    width: int  # where it is not the model's width, projections lead in and out
    scale: float = 1.0
    positions: int | None = None  # how many learned positions there are
    position_offset: int = 0  # unused rows at the start of their table


@dataclass(frozen=True)
class HeadSpec:
    tied: bool
    bias: bool = False
    scale: float = 1.0
    soft_cap: float | None = None


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    width: int
    trained_context: int
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    head: HeadSpec

    @property
    def max_context(self) -> int | None:
        """The longest context that can be run at all, if there is such a limit."""
        ropes = (layer.attention.rope for layer in self.layers)
        limits = [self.embedding.positions, *(rope.max_context for rope in ropes if rope)]
        return min((limit for limit in limits if limit is not None), default=None)
