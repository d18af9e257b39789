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
    """A file may also stack a layer's experts, as transformers does in memory: see ModuleNames."""

    experts: str = "mlp.experts"  # holds "0", "1", ..., each with these three:
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    transposed: bool | None = False  # the stacks are [experts, inputs, outputs]; None: they may be
    router: str = "mlp.gate"
    selection_bias: str = ""  # a tensor
    shared: tuple[Fused, ...] = ()  # the shared expert's gate, up and down, and its own "scale"
    latent: tuple[Fused, ...] = ()  # "narrow" and "widen"


@dataclass(frozen=True)
class ParallelExpertNames:
    dense_norm: str = ""
    expert_norms: NormNames = NormNames()
    router_gain: str = ""  # a tensor
    expert_scales: str = ""  # a tensor


@dataclass(frozen=True)
class RecurrentNames:
    """Under `block`. The assembler of each mechanism says which parts it projects."""

    block: str = ""
    projections: tuple[Fused, ...] = ()
    convolution: str = "conv1d"
    norm: str = "norm"
    # Tensors:
    a_log: str = "A_log"
    dt_bias: str = "dt_bias"
    d: str = "D"


@dataclass(frozen=True)
class LatentNames:
    narrow_q: str = "self_attn.q_a_proj"
    q_norm: str = "self_attn.q_a_layernorm"
    widen_q: str = "self_attn.q_b_proj"
    narrow_kv: str = "self_attn.kv_a_proj_with_mqa"
    kv_norm: str = "self_attn.kv_a_layernorm"
    widen_kv: str = "self_attn.kv_b_proj"
    # A GGUF file has that in two stacks, with a matrix for each head as Qiln multiplies by it.
    stacked_keys: str = "self_attn.k_b_proj"
    stacked_values: str = "self_attn.v_b_proj"


@dataclass(frozen=True)
class CrossNames:
    projections: tuple[Fused, ...] = ()  # "q", "k", "v" and "out"
    norms: NormNames = NormNames()


@dataclass(frozen=True)
class LayerInputNames:
    # Under the root, with a share for each layer:
    table: str = ""
    projection: str = ""
    projection_norm: str = ""
    # Under each layer:
    projections: tuple[Fused, ...] = ()  # "gate" and "out"
    norm: str = ""


@dataclass(frozen=True)
class DraftNames:
    """Under the root. A head's layers name their parts as the model's do."""

    owner: str = ""  # the entry of `ModuleNames.passed_over` that holds it, beside a model
    embedding_norm: str = ""
    state_norm: str = ""
    project_in: str = ""
    layers: str = "layers"
    first_layer: int = 0
    final_norm: str = "norm"
    project_out: str = ""


@dataclass(frozen=True)
class RelativeNames:
    # Under the root:
    table: str = ""
    table_norm: str = ""
    # Under each layer:
    keys: str = ""
    queries: str = ""
    content_bias: str = ""  # a tensor
    position_bias: str = ""  # a tensor


@dataclass(frozen=True)
class WeightNames:
    """Module paths, without the ".weight" or ".bias" that ends a tensor's name."""

    head: str = "lm_head"
    head_bias: str = ""  # a tensor of [1, vocab] beside the head, which may be missing
    dense_norm: str = ""  # in a classifier
    other_heads: tuple[str, ...] = ()  # what a pooled model's checkpoint may hold for other tasks
    root: str = "model"  # old checkpoints leave it out

    # Under the root:
    embedding: str = "embed_tokens"
    shared_embedding: str = ""  # stands for an encoder's or its decoder's, where that is missing
    convolutions: tuple[str, ...] = ()
    positions: str = ""
    token_types: str = ""
    embedding_norm: str = ""
    distance_biases: str = ""
    project_in: str = ""
    project_out: str = ""
    final_norm: str = "norm"
    layers: str = "layers"
    draft: DraftNames = DraftNames()

    # Under each layer:
    attention_norms: NormNames = NormNames("input_layernorm")
    q: str = "self_attn.q_proj"
    k: str = "self_attn.k_proj"
    v: str = "self_attn.v_proj"
    out: str = "self_attn.o_proj"
    output_gate: str = "self_attn.g_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    sinks: str = "self_attn.sinks"  # a tensor
    attention_inner_norm: str = "self_attn.attn_sub_norm"
    indexer: str = "self_attn.indexer"
    latent: LatentNames = LatentNames()
    cross: CrossNames = CrossNames()
    relative: RelativeNames = RelativeNames()
    recurrent: RecurrentNames = RecurrentNames()
    mlp_norms: NormNames = NormNames("post_attention_layernorm")
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_inner_norm: str = "mlp.ffn_sub_norm"
    experts: ExpertNames = ExpertNames()
    parallel_experts: ParallelExpertNames = ParallelExpertNames()
    layer_input: LayerInputNames = LayerInputNames()
    output_scale: str = ""  # a tensor
    fused: tuple[Fused, ...] = ()  # takes the place of the names of its parts
    transposed: bool = False  # the layers' matrices are stored [inputs, outputs]
    clamped: bool = False  # the module around each of them holds bounds for its input and output

    # The ends of the names of tensors that old checkpoints hold, and that the config implies.
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)
    modules: ModuleNames = field(default_factory=ModuleNames)


def separate(**modules: str) -> tuple[Fused, ...]:
    """Projections that each have a module of their own."""
    return tuple(Fused(module, (part,)) for part, module in modules.items())


# Older names of an expert's three matrices.
NUMBERED_MATRICES = ((".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj."))
