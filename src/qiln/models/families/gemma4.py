"""Gemma 4. Unlike its elders it stores each norm's gain as it is, and does not scale scores."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import (
    DraftNames,
    ExpertNames,
    LayerInputNames,
    NormNames,
    ParallelExpertNames,
    WeightNames,
    separate,
)
from qiln.models.parts import FULL, SLIDING, Described
from qiln.models.rope import read_typed_rope, set_default_rope
from qiln.models.spec import (
    AttentionSpec,
    BranchNorms,
    DraftSpec,
    LayerInputSpec,
    LayerSpec,
    MlpSpec,
    ParallelExpertsSpec,
)
from qiln.models.wrappers import WRAPPED

_NAMES = WeightNames(
    attention_norms=NormNames("input_layernorm", "post_attention_layernorm"),
    mlp_norms=NormNames("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    experts=ExpertNames("experts", router="router.proj"),
    parallel_experts=ParallelExpertNames(
        dense_norm="post_feedforward_layernorm_1",
        expert_norms=NormNames("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
        router_gain="router.scale",
        expert_scales="router.per_expert_scale",
    ),
    layer_input=LayerInputNames(
        table="embed_tokens_per_layer",
        projection="per_layer_model_projection",
        projection_norm="per_layer_projection_norm",
        projections=separate(gate="per_layer_input_gate", out="per_layer_projection"),
        norm="post_per_layer_input_norm",
    ),
    output_scale="layer_scalar",
    modules=ModuleNames(WRAPPED, router="router.proj"),
)


def gemma4_text(config: Config) -> Described:
    _set_defaults(config)
    return _decoder(config, _sharing_kv(config))


def gemma4_unified_text(config: Config) -> Described:
    """It has neither experts nor per-layer embeddings."""
    _set_unified_defaults(config)
    return _decoder(config, _sharing_kv(config))


def gemma4_assistant(config: Config) -> Described:
    text = config.section("text_config")
    _set_defaults(text)
    config.set_defaults(backbone_hidden_size=1536)
    return _assistant(config, text)


def gemma4_unified_assistant(config: Config) -> Described:
    text = config.section("text_config")
    _set_unified_defaults(text)
    config.set_defaults(backbone_hidden_size=3840)
    return _assistant(config, text)


def _assistant(config: Config, text: Config) -> Described:
    """A draft head. Its clusters of tokens only save work, which the engine does in its own way."""
    text.require("hidden_size_per_layer_input", 0)
    attentions = _attentions(text)
    spec, names = _decoder(text, [replace(a, kv_from=attentions.index(a)) for a in attentions])
    served = config.size("backbone_hidden_size")
    draft = DraftSpec(spec.layers, parts.rms_norm(text), served_width=served, borrows_kv=True)
    return replace(spec, layers=(), draft=draft), replace(
        names,
        draft=DraftNames(project_in="pre_projection", project_out="post_projection"),
        modules=ModuleNames(passed_over=("masked_embedding",)),
    )


def _decoder(config: Config, attentions: list[AttentionSpec]) -> Described:
    config.require("use_bidirectional_attention", "vision")  # which is only among an image's tokens
    norm, layer_input = parts.rms_norm(config), _layer_input(config)
    norms = BranchNorms(norm, on_output=norm)
    layers = [
        LayerSpec(
            attention,
            _mlp(config, attention),
            norms,
            norms,
            layer_input=layer_input,
            output_scale=True,
        )
        for attention in attentions
    ]
    spec = parts.decoder(config, layers, norm)
    head = replace(spec.head, soft_cap=config.optional_number("final_logit_softcapping"))
    return replace(
        spec, embedding=replace(spec.embedding, scale=spec.width**0.5), head=head
    ), _NAMES


def _set_defaults(config: Config) -> None:
    parts.set_sizes(config, vocab=262144, width=2304, layers=30, heads=8, context=131072)
    config.set_defaults(intermediate_size=9216, num_key_value_heads=4, head_dim=256)
    config.set_defaults(hidden_act="gelu_pytorch_tanh", rms_norm_eps=1e-6, sliding_window=512)
    config.set_defaults(vocab_size_per_layer_input=262144, hidden_size_per_layer_input=256)
    config.set_defaults(global_head_dim=512, num_kv_shared_layers=0, tie_word_embeddings=True)
    config.set_spellings(hidden_act=("hidden_activation",), num_experts_per_tok=("top_k_experts",))
    far = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    set_default_rope(config, full_attention=far, sliding_attention={"rope_theta": 1e4})


def _set_unified_defaults(config: Config) -> None:
    _set_defaults(config)
    config.set_defaults(max_position_embeddings=262144, sliding_window=1024)
    config.set_defaults(hidden_size_per_layer_input=0)
    config.require("hidden_size_per_layer_input", 0)
    config.require("enable_moe_block", False)


def _attentions(config: Config) -> list[AttentionSpec]:
    kinds = parts.layer_types(
        config, {FULL: FULL, SLIDING: SLIDING}, lambda index: SLIDING if (index + 1) % 6 else FULL
    )
    kinds[-1] = FULL  # whatever the config says, as in transformers
    norm = parts.rms_norm(config)
    plain = parts.grouped_heads(config, bias=config.flag("attention_bias"))
    plain = replace(plain, scale=1.0, qk_norm=norm, v_norm=replace(norm, gain=False))
    attentions: list[AttentionSpec] = []
    for index, kind in enumerate(kinds):
        attention = _with_head_sizes(config, plain, index, kind)
        attention = replace(
            attention,
            rope=read_typed_rope(config, attention.head_dim, kind),
            window=config.size("sliding_window") if kind == SLIDING else None,
            v_from_k=config.flag("attention_k_eq_v") and kind == FULL,
        )
        attentions.append(attention)
    return attentions


def _sharing_kv(config: Config) -> list[AttentionSpec]:
    """Each of the last layers reads the KV of the last one of its kind that has any."""
    attentions = _attentions(config)
    count = len(attentions)
    unshared = count - config.size("num_kv_shared_layers", least=0, most=count - 1)
    last_of_kind = {each.window: index for index, each in enumerate(attentions[:unshared])}
    for index, attention in enumerate(attentions[unshared:], unshared):
        owner = last_of_kind.get(attention.window)
        if owner is None or attentions[owner] != attention:
            config.reject("num_kv_shared_layers", "small enough to leave a layer of each kind")
        attentions[index] = replace(attention, kv_from=owner)
    return attentions


def _with_head_sizes(config: Config, plain: AttentionSpec, index: int, kind: str) -> AttentionSpec:
    """Published configs give the full layers' sizes; transformers saves them layer by layer."""
    if not config.has("per_layer_config"):
        if kind == SLIDING:
            return plain
        sizes, dim_key = config, "global_head_dim"
        heads_key = "num_global_key_value_heads" if config.flag("attention_k_eq_v") else None
    else:
        listed = config.mapping("per_layer_config")
        numbers = {str(key).lstrip("0") or "0": key for key in listed}
        if str(index) not in numbers:
            return plain
        by_layer, key = config.section("per_layer_config"), numbers[str(index)]
        sizes, dim_key, heads_key = by_layer.section(key), "head_dim", "num_key_value_heads"
        for other in sorted(by_layer.mapping(key).keys() - {dim_key, heads_key}):
            sizes.refuse(other, "only head_dim and num_key_value_heads can differ by layer")
    kv_heads = plain.kv_heads
    if heads_key and sizes.get(heads_key) is not None:
        kv_heads = sizes.divisor(heads_key, plain.heads, "heads")
    head_dim = sizes.optional_size(dim_key, most=parts.MAX_HEAD_DIM) or plain.head_dim
    return replace(plain, head_dim=head_dim, kv_heads=kv_heads)


def _mlp(config: Config, attention: AttentionSpec) -> MlpSpec | ParallelExpertsSpec:
    dense = parts.mlp(config)
    if config.flag("use_double_wide_mlp") and attention.kv_from is not None:
        dense = replace(dense, width=2 * dense.width)
    if not config.flag("enable_moe_block"):
        return dense
    experts = parts.experts(config, "moe_intermediate_size", renormalize=True)
    return ParallelExpertsSpec(dense, experts, parts.rms_norm(config))


def _layer_input(config: Config) -> LayerInputSpec | None:
    if not config.get("hidden_size_per_layer_input"):
        return None
    if config.size("vocab_size_per_layer_input") != config.size("vocab_size"):
        config.refuse("vocab_size_per_layer_input", "it must equal vocab_size")
    activation = config.choice("hidden_act", parts.ACTIVATIONS)
    return LayerInputSpec(
        config.size("hidden_size_per_layer_input"), activation, parts.rms_norm(config)
    )
