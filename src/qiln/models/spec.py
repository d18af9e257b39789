"""A model, described by mechanism and layer by layer. No family name or raw config is left."""

from dataclasses import dataclass, field
from typing import Literal

from qiln.info import PoolingInfo, PoolKind

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]
# Neighbouring rows go end to end, or column by column, or are averaged.
MergeKind = Literal["join", "interleave", "mean"]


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
    axes: tuple[int, ...] | None = None  # by frequency: which of a token's positions it turns by
    runs: int = 1  # a head is so many equal runs, each with its own pairs and frequencies


@dataclass(frozen=True)
class AlibiSpec:
    slopes: tuple[float, ...]
    gain: float = 1.0
    bfloat16: bool = False  # the bias is rounded as it was in training


@dataclass(frozen=True)
class RelativeSpec:
    """A table has a row for each distance. ops.RelativeAttention explains what scores gain."""

    reach: int  # the longest distance that it tells apart
    rows: int | None = None  # of a learned table; None: sines and cosines
    buckets: tuple[int, ...] | None = None
    norm: NormSpec | None = None  # of the table's rows
    keys: bool = True
    queries: bool = False
    shared: bool = False  # the layer's own k and q projections make those two
    bias: bool = False  # of other projections
    query_biases: bool = False


@dataclass(frozen=True)
class LatentSpec:
    """All heads' keys and values are made from one normalised row, which is the only KV head. A
    key also has rotated columns, which the heads share."""

    unrotated: int  # columns of a head's query
    rotary: int
    value_dim: int
    query_rank: int | None  # queries pass through a normalised row of this width
    norm: NormSpec


@dataclass(frozen=True)
class IndexerSpec:
    """A query sees only its best groups of positions. ops.ChooseGroups explains which."""

    heads: int
    head_dim: int
    group: int  # the positions whose keys are averaged
    count: int  # the groups that a query keeps
    norm: NormSpec


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    unbiased_keys: bool = False  # whatever `qkv_bias` says
    qkv_clip: float | None = None
    qk_norm: NormSpec | None = None
    qk_norm_per_head: bool = True  # else over all heads at once
    rope: RopeSpec | None = None
    alibi: AlibiSpec | None = None
    window: int | None = None  # a query sees this many keys, its own included
    soft_cap: float | None = None
    sinks: bool = False
    output_gate: Literal["column", "head"] | None = None  # what each sigmoid covers
    unbiased_gate: bool = False  # whatever `qkv_bias` says
    inner_norm: NormSpec | None = None  # before the output projection
    indexer: IndexerSpec | None = None
    v_norm: NormSpec | None = None
    v_from_k: bool = False  # the values are the keys, before their norm and RoPE
    kv_from: int | None = None  # the earlier layer whose keys and values it reads
    query_growth: tuple[float, int] | None = None  # `beta` and `period` of ops.ScaleByPosition
    causal: bool = True  # if not, a window reaches as far ahead as back
    distance_buckets: int = 0  # learned biases by distance, which all layers share
    farthest_bucket: int = 0  # distances from here on share the last one
    relative: RelativeSpec | None = None
    two_way_spans: bool = False  # though causal, it attends both ways within a picture
    within_segments: bool = False  # a patch sees only those of its own part of the picture
    latent: LatentSpec | None = None


@dataclass(frozen=True)
class ShortConvolutionSpec:
    """c * convolve(b * x), for three projections of the input."""

    kernel: int
    bias: bool


@dataclass(frozen=True)
class DeltaRuleSpec:
    """q, k and v are convolved first. Each head's result is normalised, then gated."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int
    activation: Activation  # of the convolution
    norm: NormSpec
    gate: Literal["silu", "sigmoid"] = "silu"


@dataclass(frozen=True)
class Mamba2Spec:
    """x, b and c are convolved first. The result is gated, then normalised group by group."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    kernel: int
    activation: Activation  # of the convolution
    norm: NormSpec
    bias: bool
    convolution_bias: bool
    dt_bounds: tuple[float, float] | None


RecurrentSpec = ShortConvolutionSpec | DeltaRuleSpec | Mamba2Spec


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool
    bias: bool = False
    inner_norm: NormSpec | None = None  # before the down projection


@dataclass(frozen=True)
class ExpertsSpec:
    """MLPs, of which a router picks `top_k` for each token. ops.Experts explains the routing."""

    width: int
    activation: Activation
    count: int
    top_k: int
    renormalize: bool
    gated: bool = True
    bias: bool = False  # of the experts and the router
    clamp: tuple[float, float] | None = None  # limit and slope
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    group_best: int = 2
    renormalize_eps: float = 0.0
    scale: float = 1.0
    shared: MlpSpec | None = None  # an expert that every token goes through
    shared_gate: bool = False  # a sigmoid scales it
    latent_width: int | None = None  # the routed experts work between projections to this width
    latent_bias: bool = False


@dataclass(frozen=True)
class ParallelExpertsSpec:
    """A dense MLP plus experts. The experts and their router each normalise the residual."""

    dense: MlpSpec
    experts: ExpertsSpec
    norm: NormSpec


@dataclass(frozen=True)
class LayerInputSpec:
    """A third branch, gated by an embedding of the token that is the layer's own."""

    width: int
    activation: Activation
    norm: NormSpec
    masked_token: int | None = None  # what the table reads where a picture's row stands


@dataclass(frozen=True)
class StreamsSpec:
    """Several residuals. A branch reads their mean, each normalised and gated by a low-rank MLP,
    and adds to each with a weight from 0 to 2. One more such mean stands for the final norm."""

    count: int
    rank: int
    norm: NormSpec


@dataclass(frozen=True)
class NgramSpec:
    """Rows that hashes of the latest tokens pick are gated, convolved and added to the streams."""

    length: int  # of the longest n-gram
    heads: int
    width: int  # of all the heads' rows
    kernel: int
    separator: int  # the token at which n-grams start again


@dataclass(frozen=True)
class BranchNorms:
    """Where the norms stand in x = on_sum(x + on_output(branch(on_input(x))))."""

    on_input: NormSpec | None = None
    on_output: NormSpec | None = None
    on_sum: NormSpec | None = None


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | None
    mlp: MlpSpec | ExpertsSpec | ParallelExpertsSpec | None
    attention_norms: BranchNorms
    mlp_norms: BranchNorms
    # The MLP reads the layer's input, through attention's norm if it has none of its own.
    parallel: bool = False
    residual_scale: float = 1.0
    recurrent: RecurrentSpec | None = None  # takes attention's place, and its norms
    layer_input: LayerInputSpec | None = None
    output_scale: bool = False  # one learned number multiplies the layer's output
    cross: AttentionSpec | None = None  # to the encoder's rows; after attention, with such norms
    ngrams: NgramSpec | None = None  # before the branches, in a model with streams


@dataclass(frozen=True)
class EmbeddingSpec:
    width: int  # where it is not the model's width, projections lead in and out
    scale: float = 1.0
    positions: int | None = None  # how many learned positions there are
    position_offset: int = 0  # unused rows at the start of their table
    padding_id: int | None = None  # this token is not counted, and takes the row of its own id
    token_types: int = 0
    norm: NormSpec | None = None


@dataclass(frozen=True)
class HeadSpec:
    tied: bool
    bias: bool = False
    scale: float = 1.0
    soft_cap: float | None = None


@dataclass(frozen=True)
class DenseSpec:
    """A layer that works on the pooled vector."""

    module: str
    width: int
    bias: bool = True
    activation: Activation | Literal["tanh"] | None = None
    norm: NormSpec | None = None
    residual: str | None = None  # the input is added, through this module if the widths differ


@dataclass(frozen=True)
class LogitScore:
    """A language model's logit for the first token, less that for any second."""

    tokens: tuple[int, ...]
    module: str
    head: HeadSpec
    capped: str = "capped_logits"  # the dense layer that a soft cap needs


@dataclass(frozen=True)
class PoolingSpec:
    """One vector for a text. If there are labels, the head then scores them."""

    kind: PoolKind
    steps: tuple[DenseSpec | Literal["normalize"], ...] = ()
    info: PoolingInfo = field(default_factory=PoolingInfo)
    from_adapters: bool = False  # the checkpoint need not have the steps or the head
    steps_tag: bool = False  # the family's token classifier has the steps too
    logit_score: LogitScore | None = None  # what the head is made of


@dataclass(frozen=True)
class FramesSpec:
    """Two convolutions of three frames, the second at a stride of two, each with a GELU."""

    filters: int  # the values of one frame


@dataclass(frozen=True)
class DraftSpec:
    """A draft head. It projects [a token's embedding, the model's state before that token], runs
    its layers, and scores the token after. Its own last state serves the next guess."""

    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    input_norm: NormSpec | None = None  # of each half
    served_width: int | None = None  # of the model's states, if the head has a width of its own
    # Attention reads the model's last KV of its own shape. `kv_from` is the first layer like it.
    borrows_kv: bool = False


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    width: int
    trained_context: int
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    head: HeadSpec
    pooling: PoolingSpec | None = None  # None: the model generates text
    deepstack: int = 0  # after each of so many first layers, a further part of a row is added
    frames: FramesSpec | None = None  # an encoder that takes these, and not tokens
    draft: DraftSpec | None = None  # without `layers`, it is all that the checkpoint holds
    streams: StreamsSpec | None = None  # they take the place of the branches' norms

    @property
    def max_context(self) -> int | None:
        """The longest context that can be run at all, if there is such a limit."""
        ropes = (layer.attention.rope for layer in self.layers if layer.attention)
        limits = [self.embedding.positions, *(rope.max_context for rope in ropes if rope)]
        return min((limit for limit in limits if limit is not None), default=None)
