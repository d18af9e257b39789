"""Where a checkpoint keeps each weight. The defaults are Llama's."""

from dataclasses import dataclass, field

from qiln.info import ModuleNames


@dataclass(frozen=True)
class Fused:
    """One module with the rows of several projections: `groups` times a share of each part."""

    module: str
    parts: tuple[str, ...] = ("q", "k", "v")
    groups: int = 1


@dataclass(frozen=True)
class NormNames:
    on_input: str = ""
    on_output: str = ""
    on_sum: str = ""


@dataclass(frozen=True)
class ExpertNames:
    block: str = "mlp"  # holds the router, and "experts.0", "experts.1", ...
    router: str = "gate"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    # In memory, and in files saved so, transformers stacks a layer's experts under these names.
    stacked_router: str = "mlp.gate"
    stacked_gate_up: str = "mlp.experts.gate_up_proj"
    stacked_down: str = "mlp.experts.down_proj"


@dataclass(frozen=True)
class WeightNames:
    """Module paths, without the ".weight" or ".bias" that ends a tensor's name."""

    head: str = "lm_head"
    root: str = "model"  # old checkpoints leave it out

    # Under the root:
    embedding: str = "embed_tokens"
    positions: str = ""
    project_in: str = ""
    project_out: str = ""
    final_norm: str = "norm"
    layers: str = "layers"

    # Under each layer:
    attention_norms: NormNames = NormNames("input_layernorm")
    q: str = "self_attn.q_proj"
    k: str = "self_attn.k_proj"
    v: str = "self_attn.v_proj"
    out: str = "self_attn.o_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    mlp_norms: NormNames = NormNames("post_attention_layernorm")
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    experts: ExpertNames = ExpertNames()
    fused: tuple[Fused, ...] = ()  # takes the place of the names of its parts
    transposed: bool = False  # the layers' matrices are stored [inputs, outputs]

    # The ends of the names of tensors that old checkpoints hold, and that the config implies.
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)
    modules: ModuleNames = field(default_factory=ModuleNames)
