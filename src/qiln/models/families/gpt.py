"""GPT-2, and the families that keep its names for settings and weights."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import Fused, NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import as_floats, plain_frequencies
from qiln.models.spec import LayerSpec, MlpSpec, ModelSpec, RopeSpec

_GPT2_NAMES = WeightNames(
    root="transformer",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norms=NormNames("ln_1"),
    out="attn.c_proj",
    mlp_norms=NormNames("ln_2"),
    up="mlp.c_fc",
    down="mlp.c_proj",
    buffers=("attn.bias", "attn.masked_bias", "attn.causal_mask", "attn.embed_positions"),
)
_GPTJ_NAMES = replace(_GPT2_NAMES, out="attn.out_proj", up="mlp.fc_in", down="mlp.fc_out")
_CODEGEN_SHARDS = 4  # its projection is still laid out for the devices that it was trained on


def gpt2(config: Config) -> Described:
    _set_defaults(config)
    spec = _with_learned_positions(config, kv_heads=None)
    if config.flag("scale_attn_by_inverse_layer_idx"):
        layers = (_scores_over(layer, index + 1) for index, layer in enumerate(spec.layers))
        spec = replace(spec, layers=tuple(layers))
    return spec, replace(_GPT2_NAMES, fused=(Fused("attn.c_attn"),), transposed=True)


def gpt_bigcode(config: Config) -> Described:
    _set_defaults(config)
    config.set_defaults(multi_query=True)
    kv_heads = 1 if config.flag("multi_query") else config.size("num_attention_heads")
    spec, fused = _with_learned_positions(config, kv_heads), Fused("attn.c_attn", groups=kv_heads)
    return spec, replace(_GPT2_NAMES, fused=(fused,), buffers=("transformer.bias",))


def gptj(config: Config) -> Described:
    names = replace(_GPTJ_NAMES, q="attn.q_proj", k="attn.k_proj", v="attn.v_proj")
    return _parallel_rotary(config), names


def codegen(config: Config) -> Described:
    spec = _parallel_rotary(config)
    if spec.width % _CODEGEN_SHARDS:
        config.reject("hidden_size", f"a multiple of {_CODEGEN_SHARDS}")
    fused = Fused("attn.qkv_proj", ("q", "v", "k"), groups=_CODEGEN_SHARDS)
    return spec, replace(_GPTJ_NAMES, fused=(fused,))


def _set_defaults(config: Config) -> None:
    parts.set_sizes(config, vocab=50257, width=768, layers=12, heads=12, context=1024)
    config.set_defaults(activation_function="gelu_new", layer_norm_epsilon=1e-5)
    config.set_defaults(scale_attn_weights=True, tie_word_embeddings=True)
    config.set_spellings(
        hidden_size=("hidden_size", "n_embd"),
        num_hidden_layers=("num_hidden_layers", "n_layer"),
        num_attention_heads=("num_attention_heads", "n_head"),
        max_position_embeddings=("max_position_embeddings", "n_positions"),
    )


def _mlp(config: Config) -> MlpSpec:
    return parts.fourfold_mlp(config, "n_inner", "activation_function", bias=True)


def _scores_over(layer: LayerSpec, divisor: int) -> LayerSpec:
    assert layer.attention is not None
    return parts.with_attention(layer, scale=layer.attention.scale / divisor)


def _with_learned_positions(config: Config, kv_heads: int | None) -> ModelSpec:
    norm = parts.layer_norm(config, "layer_norm_epsilon")
    attention = parts.even_heads(config, bias=True, kv_heads=kv_heads)
    if not config.flag("scale_attn_weights"):
        attention = replace(attention, scale=1.0)
    spec = parts.decoder(config, parts.serial_layer(attention, _mlp(config), norm), norm)
    return replace(spec, embedding=replace(spec.embedding, positions=spec.trained_context))


def _parallel_rotary(config: Config) -> ModelSpec:
    _set_defaults(config)
    parts.set_sizes(config, vocab=50400, width=4096, layers=28, heads=16, context=2048)
    config.set_defaults(rotary_dim=64, tie_word_embeddings=False)
    norm = parts.layer_norm(config, "layer_norm_epsilon")
    attention = parts.even_heads(config, bias=False)
    columns = config.size("rotary_dim", most=attention.head_dim)
    if columns % 2:
        config.reject("rotary_dim", "even")
    rope = RopeSpec(as_floats(plain_frequencies(1e4, columns)), interleaved=True)
    layer = parts.parallel_layer(replace(attention, rope=rope), _mlp(config), norm)
    return parts.decoder(config, layer, norm, head_bias=True)
