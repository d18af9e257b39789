"""BitNet: a Llama with squared ReLU, and a norm before the last projection of each branch."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import WeightNames
from qiln.models.parts import Described


def bitnet(config: Config) -> Described:
    parts.set_sizes(config, vocab=128256, width=2560, layers=30, heads=20, context=2048)
    config.set_defaults(intermediate_size=6912, num_key_value_heads=5, hidden_act="relu2")
    config.set_defaults(rms_norm_eps=1e-5, rope_theta=5e5)
    norm = parts.rms_norm(config)
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    mlp = replace(parts.mlp(config), inner_norm=norm)
    layer = parts.serial_layer(replace(attention, inner_norm=norm), mlp, norm)
    return parts.decoder(config, layer, norm), WeightNames()
