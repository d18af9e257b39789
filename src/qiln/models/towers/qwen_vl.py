"""Qwen2.5-VL, Qwen3-VL and Qwen 3.5: one input of any size, with RoPE by row and column."""

import math
from dataclasses import replace

from qiln.info import PictureInfo
from qiln.media.families.qwen_vl import Settings
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import Fused, NormNames, WeightNames
from qiln.models.rope import as_floats, mrope_axes, plain_frequencies, rope_key
from qiln.models.spec import LayerSpec, MlpSpec, ModelSpec, NormSpec, RopeSpec
from qiln.models.towers import parts as towers
from qiln.models.towers.clip import CLIP_MEAN, CLIP_STD
from qiln.models.towers.spec import (
    AddPositions,
    Deepstack,
    Merge,
    Normalize,
    Project,
    Seeing,
    Step,
    TowerSpec,
)

_ROOT = "model.visual"
_NAMES = WeightNames(
    root=_ROOT,
    layers="blocks",
    attention_norms=NormNames("norm1"),
    fused=(Fused("attn.qkv"),),
    out="attn.proj",
    mlp_norms=NormNames("norm2"),
)
_LAYER_NORM, _RMS_NORM = NormSpec("layer", 1e-6, bias=True), NormSpec("rms", 1e-6)
_MERGER = "norm", "linear_fc1", "linear_fc2"


def qwen2_5_vl(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(image_token_id=151655)
    vision = config.section("vision_config")
    vision.set_defaults(depth=32, hidden_size=3584, intermediate_size=3420, hidden_act="silu")
    vision.set_defaults(patch_size=14, window_size=112, fullatt_block_indexes=(7, 15, 23, 31))
    settings = _settings(config, vision)
    window = vision.size("window_size", least=settings.side) // settings.side
    layer = _layer(vision, parts.mlp(vision, bias=True), _RMS_NORM)
    windowed = parts.with_attention(layer, within_segments=True)
    full = _layer_numbers(vision, "fullatt_block_indexes")
    layers = tuple(layer if index in full else windowed for index in range(_depth(vision)))
    settings = replace(settings, window=window if windowed in layers else None)
    norm, *mlp = (f"{_ROOT}.merger.{name}" for name in ("ln_q", "mlp.0", "mlp.2"))
    tower = TowerSpec(
        pictures=_pictures(config, settings, text),
        patch_width=settings.patch_width,
        most_patches=settings.most_tokens * settings.join**2,
        before=(_convolution(vision, settings, bias=False),),
        layers=layers,
        names=_NAMES,
        after=(Normalize(norm, _RMS_NORM), Merge(settings.join**2), *_mlp(vision, text, *mlp)),
        renames=((f".{_ROOT}.", ".visual."),),
    )
    return Seeing(tower, _with_mrope(config, text, (16, 24, 24), in_turn=False))


def qwen3_5(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(image_token_id=248056)
    tower = _qwen3_tower(config, config.section("vision_config"), text)
    return Seeing(tower, _with_mrope(config, text, (11, 11, 10), in_turn=True))


def qwen3_vl(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(image_token_id=151655)
    vision = config.section("vision_config")
    vision.set_defaults(deepstack_visual_indexes=(8, 16, 24))
    tower = _qwen3_tower(config, vision, text)
    listed = _layer_numbers(vision, "deepstack_visual_indexes")
    mergers = [f"{_ROOT}.deepstack_merger_list.{index}" for index in range(len(listed))]
    # A model that was cut short may lack the layer that a part comes from, or the one it goes to.
    reached = [layer for layer in range(len(tower.layers)) if layer in listed][: len(text.layers)]
    deepstack, merge = [], Merge(vision.size("spatial_merge_size") ** 2)
    for layer in reached:
        norm, *mlp = (f"{mergers[listed.index(layer)]}.{name}" for name in _MERGER)
        steps = merge, Normalize(norm, _LAYER_NORM), *_mlp(vision, text, *mlp)
        deepstack.append(Deepstack(layer, steps))
    used = {mergers[listed.index(layer)] for layer in reached}
    unused = tuple(merger for merger in mergers if merger not in used)
    text = _with_mrope(config, text, (24, 20, 20), in_turn=True)
    return Seeing(
        replace(tower, deepstack=tuple(deepstack), unused=unused),
        replace(text, deepstack=len(deepstack)),
    )


def _qwen3_tower(config: Config, vision: Config, text: ModelSpec) -> TowerSpec:
    vision.set_defaults(depth=27, hidden_size=1152, intermediate_size=4304, patch_size=16)
    vision.set_defaults(hidden_act="gelu_pytorch_tanh", num_position_embeddings=2304)
    places = vision.size("num_position_embeddings")
    settings = replace(_settings(config, vision), table_side=math.isqrt(places))
    layer = _layer(vision, parts.mlp(vision, gated=False, bias=True), _LAYER_NORM)
    norm, *mlp = (f"{_ROOT}.merger.{name}" for name in _MERGER)
    return TowerSpec(
        pictures=_pictures(config, settings, text),
        patch_width=settings.patch_width,
        most_patches=settings.most_tokens * settings.join**2,
        before=(
            _convolution(vision, settings, bias=True),
            AddPositions(f"{_ROOT}.pos_embed", places, taps=4),
        ),
        layers=(layer,) * _depth(vision),
        names=replace(_NAMES, up="mlp.linear_fc1", down="mlp.linear_fc2"),
        after=(Normalize(norm, _LAYER_NORM), Merge(settings.join**2), *_mlp(vision, text, *mlp)),
    )


def _settings(config: Config, vision: Config) -> Settings:
    vision.set_defaults(spatial_merge_size=2, temporal_patch_size=2)
    vision.require("in_channels", 3)
    processor = towers.processor_of(config)
    kind = processor.get("image_processor_type")
    if kind is not None and not str(kind).startswith("Qwen"):
        processor.refuse("image_processor_type", "it must be Qwen2VLImageProcessor")
    processor.require("do_resize", True)

    def agreed(own_key: str, processor_key: str, most: int) -> int:
        processor.require(processor_key, vision.size(own_key, most=most))
        return vision.size(own_key)

    def area(old_key: str, key: str, default: int) -> int:
        """The older spelling wins, as in transformers."""
        size = processor.section("size")
        if given := processor.optional_size(old_key) or size.optional_size(old_key):
            return given
        return default if processor.get("size") is None else size.size(key)

    return Settings(
        scaling=towers.scaling(processor, mean=CLIP_MEAN, std=CLIP_STD),
        least_pixels=area("min_pixels", "shortest_edge", 56 * 56),
        most_pixels=area("max_pixels", "longest_edge", 28 * 28 * 1280),
        patch=agreed("patch_size", "patch_size", 256),
        join=agreed("spatial_merge_size", "merge_size", 32),
        frames=agreed("temporal_patch_size", "temporal_patch_size", 16),
    )


def _pictures(config: Config, settings: Settings, text: ModelSpec) -> PictureInfo:
    placeholder = config.size("image_token_id", least=0, most=text.vocab_size - 1)
    settings = replace(settings, mrope=any(layer.attention for layer in text.layers))
    return PictureInfo("qwen_vl", towers.stored(settings), placeholder, settings.patch**2)


def _convolution(vision: Config, settings: Settings, *, bias: bool) -> Project:
    kernel = 3, settings.frames, settings.patch, settings.patch
    width = vision.size("hidden_size")
    return Project(f"{_ROOT}.patch_embed.proj", width, bias, kernel=kernel, exact=True)


def _depth(vision: Config) -> int:
    vision.set_spellings(depth=("num_hidden_layers", "depth"))
    return vision.size("depth", most=parts.MAX_LAYERS)


def _layer_numbers(vision: Config, key: str) -> list[int]:
    numbers = list(vision.sequence(key) or ())
    if not all(type(number) is int for number in numbers):
        vision.reject(key, "a list of whole numbers")
    return numbers


def _layer(vision: Config, mlp: MlpSpec, norm: NormSpec) -> LayerSpec:
    vision.set_spellings(num_attention_heads=("num_attention_heads", "num_heads"))
    vision.set_defaults(num_attention_heads=16, rope_theta=1e4)
    attention = parts.even_heads(vision, bias=True)
    if attention.head_dim % 4:
        vision.reject("hidden_size", f"a multiple of 4 for each of the {attention.heads} heads")
    vision.require("head_dim", attention.head_dim)
    given = vision.section(rope_key(vision))
    given.require("rope_type", "axial", "default")
    theta = given.optional_number("rope_theta") or vision.number("rope_theta")
    frequencies = as_floats(plain_frequencies(theta, attention.head_dim // 2))
    rope = RopeSpec(frequencies * 2, axes=(0,) * len(frequencies) + (1,) * len(frequencies))
    return parts.serial_layer(replace(attention, causal=False, rope=rope), mlp, norm)


def _mlp(vision: Config, text: ModelSpec, up: str, down: str) -> tuple[Step, ...]:
    """Of a merger. Its GELU is exact, whatever the blocks use."""
    vision.require("out_hidden_size", text.width)
    joined = vision.size("hidden_size") * vision.size("spatial_merge_size") ** 2
    return Project(up, joined, activation="gelu"), Project(down, text.width)


def _with_mrope(
    config: Config, text: ModelSpec, default: tuple[int, int, int], *, in_turn: bool
) -> ModelSpec:
    own = config.section("text_config") if config.mapping("text_config") else config

    def turned(layer: LayerSpec) -> LayerSpec:
        if layer.attention is None or (rope := layer.attention.rope) is None:
            return layer
        axes = mrope_axes(own, len(rope.frequencies), default, in_turn=in_turn)
        return parts.with_attention(layer, rope=replace(rope, axes=axes))

    draft = text.draft and replace(text.draft, layers=tuple(map(turned, text.draft.layers)))
    return replace(text, layers=tuple(map(turned, text.layers)), draft=draft)
