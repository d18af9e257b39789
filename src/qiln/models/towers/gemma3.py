"""Gemma 3: SigLIP on one square, whose patches are averaged and projected."""

import math
from dataclasses import replace

from qiln.info import PictureInfo
from qiln.media.families.gemma3 import Settings
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.spec import ModelSpec, NormSpec
from qiln.models.towers import clip
from qiln.models.towers import parts as towers
from qiln.models.towers.projector import PROJECTOR, RENAMES, TOWER, placeholder
from qiln.models.towers.spec import AddPositions, Merge, Normalize, Project, Seeing, TowerSpec


def gemma3(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(mm_tokens_per_image=256)
    vision = config.section("vision_config")
    clip.set_defaults(vision, "siglip")
    vision.set_defaults(image_size=224, patch_size=16)
    vision.require("model_type", "siglip_vision_model")
    vision.require("num_channels", 3)
    width, side = vision.size("hidden_size"), vision.size("image_size", most=4096)
    patch = vision.divisor("patch_size", side, "pixels of a side")
    tokens = math.isqrt(config.size("mm_tokens_per_image"))
    pool, left_over = divmod(side // patch, tokens)
    if left_over or tokens**2 != config.size("mm_tokens_per_image"):
        config.reject("mm_tokens_per_image", f"the square of a divisor of {side // patch}")
    patches, norm = (side // patch) ** 2, parts.layer_norm(vision, "layer_norm_eps")

    processor = towers.processor_of(config)
    processor.set_defaults(size={"height": 224, "width": 224})
    processor.require("size", {"height": side, "width": side}, side, [side, side])
    processor.require("do_resize", True)
    processor.require("do_pan_and_scan", False)
    processor.require("image_seq_length", tokens**2)
    settings = Settings(towers.scaling(processor, resample=2), side, patch, pool)
    token = placeholder(config, text, 262144)
    tower = TowerSpec(
        pictures=PictureInfo("gemma3", towers.stored(settings), token, two_way=True),
        patch_width=3 * patch**2,
        most_patches=patches,
        before=(
            towers.patch_convolution(f"{TOWER}.embeddings.patch_embedding", width, patch),
            AddPositions(f"{TOWER}.embeddings.position_embedding", patches),
        ),
        layers=towers.vit_layers(vision, norm),
        names=towers.vit_names(TOWER),
        after=(
            Normalize(f"{TOWER}.post_layernorm", norm),
            Merge(pool**2, "mean"),
            Normalize(f"{PROJECTOR}.mm_soft_emb_norm", NormSpec("rms", norm.eps, gain_offset=1.0)),
            Project(f"{PROJECTOR}.mm_input_projection", text.width, bias=False, transposed=True),
        ),
        renames=(*RENAMES, (".mm_input_projection_weight.", ".mm_input_projection.weight.")),
        unused=(f"{TOWER}.head",),
    )
    layers = tuple(parts.with_attention(layer, two_way_spans=True) for layer in text.layers)
    return Seeing(tower, replace(text, layers=layers))
