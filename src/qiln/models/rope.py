"""RoPE settings, in the old spelling or as `rope_parameters`, worked out to frequencies."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.errors import CheckpointError
from qiln.models.config import Config
from qiln.models.spec import RopeSpec

Doubles = NDArray[np.float64]

_KNOWN_KEYS = frozenset(
    {"type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"}
    | {"original_max_position_embeddings", "low_freq_factor", "high_freq_factor"}
    | {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"}
    | {"short_factor", "long_factor"}
)

# These share frequencies out among a picture's axes. In text all axes have the same position.
MROPE_KEYS = "mrope_section", "mrope_interleaved"


@dataclass(frozen=True)
class _Unscaled:
    frequencies: Doubles
    theta: float
    context: int  # what the checkpoint advertises
    original_context: int  # what it was trained on before scaling


def read_rope(
    config: Config,
    head_dim: int,
    *,
    partial: bool = False,
    type_names: Mapping[str, str] | None = None,
    own_keys: Collection[str] = (),
    theta: float | None = None,
) -> RopeSpec:
    """`partial` says that the family can rotate a part of each head; `type_names` renames types.

    `own_keys` are settings that the family keeps among RoPE's, and answers for. `theta` is a
    layer's own base.
    """
    key = rope_key(config)
    settings = {**_outer_settings(config, "rope_theta"), **config.mapping(key)}
    settings = {name: value for name, value in settings.items() if name not in own_keys}
    for name in ("rope_theta", "partial_rotary_factor"):
        # transformers lets rope_scaling replace the whole of rope_parameters.
        if config.mapping("rope_parameters").get(name, settings[name]) != settings[name]:
            config.refuse("rope_scaling", f"it would undo {name}: put it all in rope_parameters")
    if theta is not None:
        settings["rope_theta"] = theta
    original = config.optional_size("original_max_position_embeddings")
    if original is not None:
        settings["original_max_position_embeddings"] = original
    return _rope(config, settings, key, head_dim, partial, type_names or {})


def rope_key(config: Config) -> str:
    return "rope_scaling" if config.mapping("rope_scaling") else "rope_parameters"


def set_default_rope(config: Config, **parameters: Any) -> None:
    """For a config that has no RoPE settings in either spelling."""
    if not config.mapping("rope_scaling"):
        config.set_if_null("rope_parameters", parameters)


def query_growth(config: Config) -> tuple[float, int] | None:
    """Mistral keeps this among RoPE's settings."""
    rope = config.section(rope_key(config))
    if rope.get("llama_4_scaling_beta") == 0:
        return None
    return rope.number("llama_4_scaling_beta"), rope.size("original_max_position_embeddings")


def read_typed_rope(config: Config, head_dim: int, layer_type: str) -> RopeSpec:
    """For a family that has only ever kept RoPE in `rope_parameters`, by the type of layer."""
    config.require("rope_scaling")
    settings = config.section("rope_parameters").mapping(layer_type)
    key = f"rope_parameters.{layer_type}"
    if settings.get("rope_type") != "proportional":
        return _rope(config, {"rope_theta": None, **settings}, key, head_dim, False, {})
    # Pairs and exponents span the whole head, and the pairs after the first share stand still.
    rope = Config(settings, f"{key}.")
    share = rope.optional_number("partial_rotary_factor") or 1.0
    if share > 1:
        rope.reject("partial_rotary_factor", "at most 1")
    factor = rope.optional_number("factor") or 1.0
    whole = {**settings, "rope_type": "linear", "factor": factor, "partial_rotary_factor": None}
    frequencies = _rope(config, whole, key, head_dim, False, {}).frequencies
    turning = int(share * head_dim // 2)
    return RopeSpec(frequencies[:turning] + (0.0,) * (len(frequencies) - turning))


def read_layer_rope(config: Config, head_dim: int, layer_type: str, theta_key: str) -> RopeSpec:
    """For a family whose full and sliding layers each have their own settings."""
    by_type = config.section("rope_parameters")
    if not config.mapping("rope_parameters").keys() <= {"full_attention", "sliding_attention"}:
        config.reject("rope_parameters", "an object with full_attention and sliding_attention")
    settings = {**_outer_settings(config, theta_key), **by_type.mapping(layer_type)}
    key = f"rope_parameters.{layer_type}"
    if layer_type == "full_attention" and (scaling := config.mapping("rope_scaling")):
        # transformers lays the old spelling over plain RoPE, so a bare "type" would be lost.
        if scaling.get("type", "default") != "default" and "rope_type" not in scaling:
            config.refuse("rope_scaling", 'write "rope_type" in place of "type"')
        settings, key = {**settings, **scaling}, "rope_scaling"
    return _rope(config, settings, key, head_dim, partial=False, type_names={})


def mrope_axes(
    config: Config, pairs: int, default: tuple[int, int, int], *, in_turn: bool
) -> tuple[int, ...]:
    """M-RoPE shares the frequencies out among time, row and column: in turn, or in three runs."""
    rope = config.section(rope_key(config))
    rope.set_defaults(mrope_section=default)
    rope.require("mrope_interleaved", in_turn)
    shares = rope.numbers("mrope_section", 3)
    if pairs < 3 or any(share % 1 for share in shares) or not (in_turn or sum(shares) == pairs):
        rope.reject("mrope_section", f"three whole shares of the {pairs} frequencies")
    if in_turn:
        return tuple(pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis for axis, share in enumerate(shares) for _ in range(int(share)))


def plain_frequencies(theta: float, columns: int) -> Doubles:
    return np.asarray(theta ** -(np.arange(0, columns, 2) / columns), np.float64)


def as_floats(values: Doubles) -> tuple[float, ...]:
    return tuple(values.astype(np.float32).tolist())


def _outer_settings(config: Config, theta_key: str) -> dict[str, Any]:
    share = config.optional_number("partial_rotary_factor")
    return {"rope_theta": config.optional_number(theta_key), "partial_rotary_factor": share}


def _rope(
    config: Config,
    settings: Mapping[str, Any],
    key: str,
    head_dim: int,
    partial: bool,
    type_names: Mapping[str, str],
) -> RopeSpec:
    rope = Config(settings, f"{key}.")
    rope.set_spellings(rope_type=("rope_type", "type"))
    rope.set_defaults(rope_type="default")
    scalings = {**_SCALINGS, **{old: _SCALINGS[new] for old, new in type_names.items()}}
    scaling = rope.choice("rope_type", scalings)
    for unknown in sorted(settings.keys() - _KNOWN_KEYS):
        rope.require(unknown)

    share = rope.optional_number("partial_rotary_factor") or 1.0
    if share != 1 and not partial:
        rope.refuse("partial_rotary_factor", "this family rotates the whole of each head")
    columns = int(head_dim * share)
    if columns % 2 or not 0 < columns <= head_dim:
        raise CheckpointError(
            f"config.json makes RoPE rotate {columns} of a head's {head_dim} columns, which is not "
            "an even part of them; check head_dim and partial_rotary_factor"
        )
    theta = rope.number("rope_theta")
    if theta <= 1:
        rope.reject("rope_theta", "more than 1")
    context = config.size("max_position_embeddings")
    rope.set_defaults(original_max_position_embeddings=context)
    original = rope.size("original_max_position_embeddings", least=2)
    return scaling(rope, _Unscaled(plain_frequencies(theta, columns), theta, context, original))


def _default(rope: Config, plain: _Unscaled) -> RopeSpec:
    return RopeSpec(as_floats(plain.frequencies))


def _linear(rope: Config, plain: _Unscaled) -> RopeSpec:
    return RopeSpec(as_floats(plain.frequencies / rope.number("factor")))


def _dynamic(rope: Config, plain: _Unscaled) -> RopeSpec:
    return RopeSpec(as_floats(plain.frequencies), max_context=plain.context)


def _llama3(rope: Config, plain: _Unscaled) -> RopeSpec:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        rope.reject("high_freq_factor", "at least low_freq_factor")
    turns = plain.frequencies * plain.original_context / (2 * math.pi)
    slowed = np.interp(turns, [low, high], [1.0, 0.0])
    return RopeSpec(_blend(plain.frequencies, rope.number("factor"), slowed))


def _yarn(rope: Config, plain: _Unscaled) -> RopeSpec:
    rope.set_defaults(truncate=True)
    factor = _stretch(rope, plain)
    pairs = len(plain.frequencies)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(plain.original_context / (2 * math.pi * turns), plain.theta)

    def temperature(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_makes(rope.optional_number("beta_fast") or 32)
    last = pair_that_makes(rope.optional_number("beta_slow") or 1)
    if rope.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - float(first)) / (float(last - first) or 0.001), 0, 1)

    scale = temperature(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = temperature(rope.number("mscale")) / temperature(rope.number("mscale_all_dim"))
    scale = rope.optional_number("attention_factor") or scale
    return RopeSpec(_blend(plain.frequencies, factor, slowed), scale)


def _longrope(rope: Config, plain: _Unscaled) -> RopeSpec:
    short, long = (
        as_floats(plain.frequencies / rope.numbers(key, len(plain.frequencies)))
        for key in ("short_factor", "long_factor")
    )
    scale = math.sqrt(1 + math.log(max(_stretch(rope, plain), 1), plain.original_context))
    scale = rope.optional_number("attention_factor") or scale
    return RopeSpec(short, scale, long_frequencies=long, long_beyond=plain.original_context)


def _stretch(rope: Config, plain: _Unscaled) -> float:
    return rope.optional_number("factor") or plain.context / plain.original_context


def _blend(frequencies: Doubles, factor: float, slowed: Doubles) -> tuple[float, ...]:
    """Divides each frequency by `factor` to the degree that `slowed`, from 0 to 1, says."""
    return as_floats(frequencies * (1 - slowed + slowed / factor))


_SCALINGS: dict[str, Callable[[Config, _Unscaled], RopeSpec]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
