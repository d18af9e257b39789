"""What the Mamba-2 hybrids share. A family spells its settings onto Granite's names."""

import math

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import Fused, separate
from qiln.models.spec import Mamba2Spec

PROJECTIONS = (Fused("in_proj", ("z", "x", "b", "c", "dt")), *separate(out="out_proj"))
_UNBOUNDED = 3e38  # finite, so that it can be stored as a setting


def read_mamba2(config: Config, head_dim: int, activation_key: str) -> Mamba2Spec:
    heads = config.size("mamba_n_heads", most=parts.MAX_HEADS)
    return Mamba2Spec(
        heads=heads,
        head_dim=head_dim,
        groups=config.divisor("mamba_n_groups", heads, "heads"),
        state_size=config.size("mamba_d_state", most=parts.MAX_HEAD_DIM),
        kernel=config.size("mamba_d_conv", least=2, most=parts.MAX_KERNEL),
        activation=config.choice(activation_key, parts.ACTIVATIONS),
        norm=parts.rms_norm(config),
        bias=config.flag("mamba_proj_bias"),
        convolution_bias=config.flag("mamba_conv_bias"),
        dt_bounds=_step_bounds(config),
    )


def _step_bounds(config: Config) -> tuple[float, float] | None:
    """transformers applies these only to prompts. Here every token has them, as in training."""
    given = config.sequence("time_step_limit") or (0, math.inf)
    bounds = [math.inf if each == {"__float__": "Infinity"} else each for each in given]
    are_numbers = len(bounds) == 2 and all(type(each) in (int, float) for each in bounds)
    if not (are_numbers and 0 <= bounds[0] <= bounds[1] and bounds[0] < _UNBOUNDED):
        config.reject("time_step_limit", "a lower and an upper bound, neither of them negative")
    if bounds == [0, math.inf]:
        return None
    return float(bounds[0]), float(min(bounds[1], _UNBOUNDED))
