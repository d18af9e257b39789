"""OPT, and Galactica, which leaves out its biases."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.spec import BranchNorms, EmbeddingSpec, LayerSpec, NormSpec

_NAMES = WeightNames(
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    project_in="decoder.project_in",
    project_out="decoder.project_out",
    final_norm="decoder.final_layer_norm",
    layers="decoder.layers",
    attention_norms=NormNames(on_input="self_attn_layer_norm", on_sum="self_attn_layer_norm"),
    out="self_attn.out_proj",
    mlp_norms=NormNames(on_input="final_layer_norm", on_sum="final_layer_norm"),
    up="fc1",
    down="fc2",
    buffers=("decoder.version",),
)


def opt(config: Config) -> Described:
    parts.set_sizes(config, vocab=50272, width=768, layers=12, heads=12, context=2048)
    config.set_defaults(ffn_dim=3072, activation_function="relu", tie_word_embeddings=True)
    config.set_defaults(enable_bias=True, layer_norm_elementwise_affine=True)
    config.set_defaults(do_layer_norm_before=True)
    bias, affine = config.flag("enable_bias"), config.flag("layer_norm_elementwise_affine")
    norm = NormSpec("layer", 1e-5, gain=affine, bias=affine)
    norm_first = config.flag("do_layer_norm_before")
    norms = BranchNorms(on_input=norm) if norm_first else BranchNorms(on_sum=norm)
    mlp = parts.fourfold_mlp(config, "ffn_dim", "activation_function", bias=bias)
    layer = LayerSpec(parts.even_heads(config, bias=bias), mlp, norms, norms)
    final_norm = norm if norm_first and not config.flag("_remove_final_layer_norm") else None
    spec = parts.decoder(config, layer, final_norm)
    width = config.optional_size("word_embed_proj_dim") or spec.width
    embedding = EmbeddingSpec(width, positions=spec.trained_context, position_offset=2)
    return replace(spec, embedding=embedding), _NAMES
