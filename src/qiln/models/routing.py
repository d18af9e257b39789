"""DeepSeek V3's router and experts, which several families have taken over."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import ExpertNames, separate
from qiln.models.spec import ExpertsSpec, MlpSpec

EXPERT_NAMES = ExpertNames(
    selection_bias="mlp.gate.e_score_correction_bias",
    shared=separate(**{part: f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")}),
)


def sigmoid_experts(config: Config) -> ExpertsSpec:
    """The best experts of the best groups, by a sigmoid score plus a learned bias."""
    config.set_spellings(num_experts=("num_local_experts", "n_routed_experts"))
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    experts = parts.experts(
        config, "moe_intermediate_size", renormalize=config.flag("norm_topk_prob")
    )
    groups = config.divisor("n_group", experts.count, "experts")
    top_groups, size = config.size("topk_group", most=groups), experts.count // groups
    if groups > 1 and (size < 2 or experts.top_k > top_groups * size):
        config.reject("n_group", "small enough for two experts in each, and enough to choose from")
    return replace(
        experts,
        scoring="sigmoid",
        selection_bias=True,
        groups=groups,
        top_groups=top_groups,
        renormalize_eps=1e-20,
        scale=config.number("routed_scaling_factor"),
    )


def with_shared_experts(config: Config, experts: ExpertsSpec) -> ExpertsSpec:
    width = experts.width * config.size("n_shared_experts")
    return replace(experts, shared=MlpSpec(width, experts.activation, gated=True))
