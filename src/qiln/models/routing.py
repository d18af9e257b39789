"""DeepSeek's routers, experts and draft head, which several families have taken over."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import DraftNames, ExpertNames, WeightNames, separate
from qiln.models.spec import DraftSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec

EXPERT_NAMES = ExpertNames(
    selection_bias="mlp.gate.e_score_correction_bias",
    shared=separate(**{part: f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")}),
)


def sigmoid_experts(config: Config) -> ExpertsSpec:
    """The best experts of the best groups, by a sigmoid score plus a learned bias."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    return replace(_experts(config, group_best=2), scoring="sigmoid", selection_bias=True)


def softmax_experts(config: Config, group_best: int | None) -> ExpertsSpec:
    """A group is worth so many of its best experts. With None, there are no groups."""
    config.require("scoring_func", "softmax")
    return _experts(config, group_best)


def _experts(config: Config, group_best: int | None) -> ExpertsSpec:
    config.set_spellings(num_experts=("num_local_experts", "n_routed_experts"))
    experts = parts.experts(
        config, "moe_intermediate_size", renormalize=config.flag("norm_topk_prob")
    )
    experts = replace(experts, renormalize_eps=1e-20, scale=config.number("routed_scaling_factor"))
    if group_best is None:
        return experts
    groups = config.divisor("n_group", experts.count, "experts")
    top_groups, size = config.size("topk_group", most=groups), experts.count // groups
    if groups > 1 and (size < group_best or experts.top_k > top_groups * size):
        config.reject("n_group", "small enough for two experts in each, and enough to choose from")
    return replace(experts, groups=groups, top_groups=top_groups, group_best=group_best)


def with_shared_experts(config: Config, experts: ExpertsSpec, bias: bool = False) -> ExpertsSpec:
    width = experts.width * config.size("n_shared_experts")
    return replace(experts, shared=MlpSpec(width, experts.activation, gated=True, bias=bias))


def with_draft_layer(config: Config, model: ModelSpec, layer: LayerSpec) -> parts.Described:
    """Draft heads are stored as further layers, of which the first is run."""
    config.set_defaults(num_mtp_layers=1)
    config.set_spellings(num_mtp_layers=("num_nextn_predict_layers", "num_mtp_layers"))
    count, norm = len(model.layers), parts.rms_norm(config)
    heads = range(config.size("num_mtp_layers", least=0, most=parts.MAX_LAYERS))
    modules = ModuleNames(passed_over=tuple(f"model.layers.{count + head}" for head in heads))
    names = WeightNames(experts=EXPERT_NAMES, modules=modules, draft=_after_layers(count))
    draft = DraftSpec((layer,), norm, input_norm=norm)
    return replace(model, draft=draft if heads else None), names


def _after_layers(count: int) -> DraftNames:
    layer = f"layers.{count}"
    return DraftNames(
        owner=f"model.{layer}",
        embedding_norm=f"{layer}.enorm",
        state_norm=f"{layer}.hnorm",
        project_in=f"{layer}.eh_proj",
        first_layer=count,
        final_norm=f"{layer}.shared_head.norm",
    )
