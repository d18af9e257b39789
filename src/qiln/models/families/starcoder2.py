"""StarCoder 2."""

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import WeightNames
from qiln.models.parts import Described


def starcoder2(config: Config) -> Described:
    parts.set_sizes(config, vocab=49152, width=3072, layers=30, heads=24, context=4096)
    config.set_defaults(intermediate_size=12288, num_key_value_heads=2, rope_theta=1e4)
    config.set_defaults(hidden_act="gelu_pytorch_tanh", norm_epsilon=1e-5)
    config.set_defaults(use_bias=True, tie_word_embeddings=True)
    bias = config.flag("use_bias")
    norm = parts.layer_norm(config, "norm_epsilon")
    attention = parts.rotary_attention(config, bias=bias)
    layer = parts.serial_layer(attention, parts.mlp(config, gated=False, bias=bias), norm)
    layer = parts.with_window(layer, config.optional_size("sliding_window"))
    return parts.decoder(config, layer, norm), WeightNames(up="mlp.c_fc", down="mlp.c_proj")
