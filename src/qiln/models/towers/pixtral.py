"""Pixtral's tower, which takes any shape of picture, and the projector of Mistral 3."""

import math
from dataclasses import replace

import numpy as np

from qiln.info import PictureInfo
from qiln.media.families import pixtral as arrangement
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import NormNames, WeightNames
from qiln.models.rope import as_floats, plain_frequencies
from qiln.models.spec import ModelSpec, NormSpec, RopeSpec
from qiln.models.towers import parts as towers
from qiln.models.towers import projector
from qiln.models.towers.clip import CLIP_MEAN, CLIP_STD, width_and_height
from qiln.models.towers.spec import Merge, Normalize, Project, Seeing, Step, TowerSpec

_NORM = NormSpec("rms", 1e-5)


def mistral3(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(vision_feature_layer=-1, multimodal_projector_bias=False)
    placeholder = projector.placeholder(config, text, 10)
    return _joined(config, text, "pixtral", placeholder)


def lighton_ocr(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(vision_feature_layer=-1, multimodal_projector_bias=False)
    config.require("vision_feature_layer", -1)
    config.require("multimodal_projector_bias", False)
    config.require("projector_hidden_act", "gelu")
    return _joined(config, text, "lighton_ocr", projector.placeholder(config, text, 151655))


def _joined(config: Config, text: ModelSpec, family: str, placeholder: int) -> Seeing:
    config.set_defaults(spatial_merge_size=2)
    join, vision = config.size("spatial_merge_size", most=32), config.section("vision_config")
    vision.require("model_type", "pixtral")
    tower = pixtral_tower(vision, towers.processor_of(config), family, placeholder, join)
    if text.final_norm is None or text.final_norm.kind != "rms":
        config.refuse("text_config", "the projector needs a text model with rms_norm_eps")
    steps: tuple[Step, ...] = (
        Normalize(f"{projector.PROJECTOR}.norm", NormSpec("rms", text.final_norm.eps)),
        Merge(join**2, "interleave"),
        Project(
            f"{projector.PROJECTOR}.patch_merger.merging_layer",
            vision.size("hidden_size"),
            bias=False,
        ),
    )
    return projector.projected(config, text, tower, steps)


def pixtral_tower(
    vision: Config, processor: Config, family: str, placeholder: int, join: int
) -> TowerSpec:
    """Up to its last layer. `family` names the arrangement."""
    vision.set_defaults(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24)
    vision.set_defaults(num_attention_heads=16, patch_size=16, hidden_act="gelu")
    vision.require("num_channels", 3)
    width, patch = vision.size("hidden_size"), vision.size("patch_size", most=256)
    attention = parts.even_heads(vision, bias=False)
    vision.require("head_dim", attention.head_dim)
    attention = replace(attention, causal=False, rope=_rope(vision, attention.head_dim))
    settings = _settings(processor, family, patch, join)
    block = patch * join
    blocks = math.prod(math.ceil((side + settings.unit - 1) / block) for side in settings.largest)
    root = projector.TOWER
    return TowerSpec(
        pictures=PictureInfo(family, towers.stored(settings), placeholder, patch**2),
        patch_width=3 * patch**2,
        most_patches=blocks * join**2,
        before=(
            towers.patch_convolution(f"{root}.patch_conv", width, patch, bias=False),
            Normalize(f"{root}.ln_pre", _NORM),
        ),
        layers=(parts.serial_layer(attention, parts.mlp(vision), _NORM),)
        * parts.layer_count(vision),
        names=WeightNames(
            root=root,
            layers="transformer.layers",
            attention_norms=NormNames("attention_norm"),
            q="attention.q_proj",
            k="attention.k_proj",
            v="attention.v_proj",
            out="attention.o_proj",
            mlp_norms=NormNames("ffn_norm"),
            gate="feed_forward.gate_proj",
            up="feed_forward.up_proj",
            down="feed_forward.down_proj",
        ),
        after=(),
    )


def _rope(vision: Config, head_dim: int) -> RopeSpec:
    """A patch's row turns the even frequencies, and its column the odd ones."""
    vision.require("rope_scaling")
    vision.set_defaults(rope_theta=10000.0)
    rope = vision.section("rope_parameters")
    rope.set_defaults(rope_theta=vision.number("rope_theta"))
    rope.require("rope_type", "axial", "default")
    if head_dim % 4:
        vision.reject("hidden_size", "a multiple of four times the heads")
    frequencies = plain_frequencies(rope.number("rope_theta"), head_dim)
    dealt = np.concatenate([frequencies[0::2], frequencies[1::2]])
    return RopeSpec(as_floats(dealt), axes=(0,) * (head_dim // 4) + (1,) * (head_dim // 4))


def _settings(processor: Config, family: str, patch: int, join: int) -> arrangement.Settings:
    processor.set_defaults(size={"longest_edge": 1024})
    processor.require("do_resize", True)
    processor.require("do_center_crop", False)
    processor.require("spatial_merge_size", join)
    unit = patch * join
    if family == "lighton_ocr":  # its processor leaves the rounding to the image processor's patch
        processor.set_defaults(patch_size=16)
        unit, height = width_and_height(processor, "patch_size")
        if unit != height or unit not in (patch, patch * join):
            processor.refuse("patch_size", f"it must be {patch} or {patch * join}")
    else:
        processor.require("patch_size", patch, {"height": patch, "width": patch})
        processor.require("image_token", arrangement.MARKER)
        processor.require("image_break_token", arrangement.ROW_END)
        processor.require("image_end_token", arrangement.END)
    size = processor.get("size")
    if isinstance(size, dict) and size.get("longest_edge") is not None:
        largest = (processor.section("size").size("longest_edge", most=2**14),) * 2
    else:
        largest = width_and_height(processor, "size")
    scaling = towers.scaling(processor, mean=CLIP_MEAN, std=CLIP_STD)
    return arrangement.Settings(scaling, largest, unit, patch, join)
