"""The pieces from which families are put together, read from settings of the usual names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from qiln.models.config import Config
from qiln.models.names import WeightNames
from qiln.models.rope import read_rope
from qiln.models.spec import (
    Activation,
    AttentionSpec,
    BranchNorms,
    EmbeddingSpec,
    ExpertsSpec,
    HeadSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    RecurrentSpec,
)

T = TypeVar("T")
Described = tuple[ModelSpec, WeightNames]
Family = Callable[[Config], Described]

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_DIM = 1024
MAX_EXPERTS = 1024
MAX_KERNEL = 64

FULL, SLIDING = "full_attention", "sliding_attention"

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
}


def set_sizes(
    config: Config, *, vocab: int, width: int, layers: int, heads: int, context: int
) -> None:
    """Sets the defaults that every family has."""
    config.set_defaults(
        vocab_size=vocab,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=context,
    )


def layer_count(config: Config) -> int:
    return config.size("num_hidden_layers", most=MAX_LAYERS)


def rms_norm(config: Config) -> NormSpec:
    return NormSpec("rms", config.number("rms_norm_eps"))


def layer_norm(config: Config, key: str) -> NormSpec:
    return NormSpec("layer", config.number(key), bias=True)


def even_heads(config: Config, *, bias: bool, kv_heads: int | None = None) -> AttentionSpec:
    """Attention whose heads share out the model's width, with nothing for positions yet."""
    heads = config.size("num_attention_heads", most=MAX_HEADS)
    width = config.size("hidden_size", most=heads * MAX_HEAD_DIM)
    if width % heads:
        config.reject("hidden_size", f"a multiple of the {heads} heads")
    head_dim = width // heads
    return AttentionSpec(heads, kv_heads or heads, head_dim, head_dim**-0.5, bias, bias)


def grouped_heads(config: Config, *, bias: bool = False) -> AttentionSpec:
    """Attention that takes `head_dim` and `num_key_value_heads`, with nothing for positions yet."""
    heads = config.size("num_attention_heads", most=MAX_HEADS)
    head_dim = config.optional_size("head_dim", most=MAX_HEAD_DIM)
    if head_dim is None:
        head_dim = config.size("hidden_size", least=heads, most=heads * MAX_HEAD_DIM) // heads
    kv_heads = kv_head_count(config, "num_key_value_heads")
    return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, bias, bias)


def kv_head_count(config: Config, key: str) -> int:
    heads = config.size("num_attention_heads")
    kv_heads = config.optional_size(key) or heads
    if heads % kv_heads:
        config.reject(key, f"a divisor of the {heads} heads")
    return kv_heads


def rotary_attention(config: Config, *, bias: bool = False, partial: bool = False) -> AttentionSpec:
    attention = grouped_heads(config, bias=bias)
    return replace(attention, rope=read_rope(config, attention.head_dim, partial=partial))


def mlp(config: Config, *, gated: bool = True, bias: bool = False) -> MlpSpec:
    activation = config.choice("hidden_act", ACTIVATIONS)
    return MlpSpec(config.size("intermediate_size"), activation, gated, bias)


def fourfold_mlp(config: Config, width_key: str, activation_key: str, *, bias: bool) -> MlpSpec:
    """An ungated MLP that is four times as wide as the model, unless the config says otherwise."""
    width = config.optional_size(width_key) or 4 * config.size("hidden_size")
    return MlpSpec(width, config.choice(activation_key, ACTIVATIONS), gated=False, bias=bias)


def experts(config: Config, width_key: str, *, renormalize: bool) -> ExpertsSpec:
    count = config.size("num_experts", most=MAX_EXPERTS)
    top_k = config.size("num_experts_per_tok", most=count)
    activation = config.choice("hidden_act", ACTIVATIONS)
    return ExpertsSpec(config.size(width_key), activation, count, top_k, renormalize)


def serial_layer(
    first: AttentionSpec | RecurrentSpec | None, mlp: MlpSpec | ExpertsSpec | None, norm: NormSpec
) -> LayerSpec:
    """Attention or a recurrence, then the MLP, each behind a norm."""
    norms = BranchNorms(norm if first else None), BranchNorms(norm if mlp else None)
    if isinstance(first, AttentionSpec):
        return LayerSpec(first, mlp, *norms)
    return LayerSpec(None, mlp, *norms, recurrent=first)


def parallel_layer(attention: AttentionSpec, mlp: MlpSpec, norm: NormSpec) -> LayerSpec:
    """Attention and the MLP side by side, behind one norm."""
    return LayerSpec(attention, mlp, BranchNorms(norm), BranchNorms(), parallel=True)


def layer_types(
    config: Config,
    known: Mapping[str, T],
    by_default: Callable[[int], str],
    key: str = "layer_types",
) -> list[T]:
    """What `known` has for each layer's type: by the list at `key`, where that is given."""
    count = layer_count(config)
    kinds = config.sequence(key)
    if kinds is None:
        kinds = [by_default(index) for index in range(count)]
    if len(kinds) < count:
        config.reject(key, f"a list with an entry for each of the {count} layers")
    return look_up_types(config, key, kinds, known)[:count]


def dense_or_sparse(
    config: Config, sparse: ExpertsSpec, dense_layers: int
) -> list[MlpSpec | ExpertsSpec]:
    """By `mlp_layer_types`. Without that list, so many first layers are dense."""
    known: dict[str, MlpSpec | ExpertsSpec] = {"dense": mlp(config), "sparse": sparse}
    return layer_types(
        config,
        known,
        lambda index: "dense" if index < dense_layers else "sparse",
        "mlp_layer_types",
    )


def look_up_types(
    config: Config, key: str, kinds: Sequence[Any], known: Mapping[str, T]
) -> list[T]:
    if not all(isinstance(kind, str) and kind in known for kind in kinds):
        config.refuse(key, f"supported: {', '.join(known)}")
    return [known[kind] for kind in kinds]


def sliding_layers(config: Config, by_default: Callable[[int], bool]) -> list[bool]:
    """Says of each layer whether it has a window."""
    known = {FULL: False, SLIDING: True}
    return layer_types(config, known, lambda index: SLIDING if by_default(index) else FULL)


def with_attention(layer: LayerSpec, **changes: Any) -> LayerSpec:
    return replace(layer, attention=layer.attention and replace(layer.attention, **changes))


def with_window(layer: LayerSpec, window: int | None) -> LayerSpec:
    return with_attention(layer, window=window)


def decoder(
    config: Config,
    layers: LayerSpec | Iterable[LayerSpec],
    final_norm: NormSpec | None,
    *,
    head_bias: bool = False,
) -> ModelSpec:
    """A model of these layers, or of one layer repeated."""
    if isinstance(layers, LayerSpec):
        layers = [layers] * layer_count(config)
    width = config.size("hidden_size")
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        width=width,
        trained_context=config.size("max_position_embeddings"),
        embedding=EmbeddingSpec(width),
        layers=tuple(layers),
        final_norm=final_norm,
        head=HeadSpec(tied=config.flag("tie_word_embeddings"), bias=head_bias),
    )


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for the largest power of two; further heads fall between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return tuple(2 ** (-4 * step / whole) for step in steps)
