"""LFM2-VL: SigLIP 2 on inputs of any shape, whose patches are joined and go through an MLP."""

import math

from qiln.info import PictureInfo
from qiln.media.antialias import taps_needed
from qiln.media.families.lfm2_vl import Settings, Tiling
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.spec import ModelSpec, NormSpec
from qiln.models.towers import clip
from qiln.models.towers import parts as towers
from qiln.models.towers.projector import PROJECTOR, RENAMES, TOWER, placeholder
from qiln.models.towers.spec import AddPositions, Merge, Normalize, Project, Seeing, TowerSpec


def lfm2_vl(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(downsample_factor=2, projector_hidden_size=2560)
    config.set_defaults(projector_hidden_act="gelu", projector_bias=True)
    config.set_defaults(projector_use_layernorm=True)
    vision = config.section("vision_config")
    clip.set_defaults(vision, "siglip")
    vision.require("model_type", "siglip2_vision_model")
    vision.require("num_channels", 3)
    settings, norm = _settings(config, vision), parts.layer_norm(vision, "layer_norm_eps")
    joined_norm = Normalize(f"{PROJECTOR}.layer_norm", NormSpec("layer", 1e-5, bias=True))
    bias, hidden = config.flag("projector_bias"), config.size("projector_hidden_size")
    activation = config.choice("projector_hidden_act", parts.ACTIVATIONS)
    token = placeholder(config, text, 396)
    tower = TowerSpec(
        pictures=PictureInfo("lfm2_vl", towers.stored(settings), token, settings.patch**2),
        patch_width=3 * settings.patch**2,
        most_patches=settings.longest_run * settings.join**2,
        before=(
            Project(f"{TOWER}.embeddings.patch_embedding", vision.size("hidden_size"), exact=True),
            AddPositions(
                f"{TOWER}.embeddings.position_embedding", settings.table_side**2, settings.taps
            ),
        ),
        layers=towers.vit_layers(vision, norm),
        names=towers.vit_names(TOWER),
        after=(
            Normalize(f"{TOWER}.post_layernorm", norm),
            Merge(settings.join**2),
            *([joined_norm] if config.flag("projector_use_layernorm") else []),
            Project(f"{PROJECTOR}.linear_1", hidden, bias, activation),
            Project(f"{PROJECTOR}.linear_2", text.width, bias),
        ),
        renames=RENAMES,
        unused=(f"{TOWER}.head",),
    )
    return Seeing(tower, text)


def _settings(config: Config, vision: Config) -> Settings:
    vision.set_defaults(num_patches=256, patch_size=16)
    table_side = math.isqrt(vision.size("num_patches", most=4096))
    if table_side**2 != vision.size("num_patches"):
        vision.reject("num_patches", "a square")
    patch, join = vision.size("patch_size", most=256), config.size("downsample_factor", most=16)
    processor = towers.processor_of(config)
    processor.set_defaults(encoder_patch_size=16, downsample_factor=2)
    processor.set_defaults(min_image_tokens=64, max_image_tokens=256)
    processor.require("encoder_patch_size", patch)
    processor.require("downsample_factor", join)
    processor.require("use_image_special_tokens", True)
    most = processor.size("max_image_tokens", most=2**14)
    least, tiling = processor.size("min_image_tokens", most=most), _tiling(processor, patch * join)
    # Shrinking rounds each side down, which can halve it.
    fewest = min(least, max(most // 4, 1), (tiling.side // (patch * join)) ** 2 if tiling else most)
    taps = taps_needed(table_side, fewest * join**2)
    scaling = towers.scaling(processor, resample=2)
    return Settings(scaling, patch, join, least, most, tiling, table_side, taps)


def _tiling(processor: Config, row_side: int) -> Tiling | None:
    processor.set_defaults(do_image_splitting=True, min_tiles=2, max_tiles=10, tile_size=512)
    processor.set_defaults(max_pixels_tolerance=2.0, use_thumbnail=True)
    if not processor.flag("do_image_splitting") or processor.size("max_tiles") == 1:
        return None
    most = processor.size("max_tiles", most=1024)
    if processor.size("min_tiles", most=most) == 1:  # transformers then miscounts a lone tile
        processor.refuse("min_tiles", "it must be at least 2")
    side = processor.size("tile_size", most=4096)
    if side % row_side:
        processor.reject("tile_size", f"a multiple of {row_side}")
    tolerance, thumbnail = processor.number("max_pixels_tolerance"), processor.flag("use_thumbnail")
    return Tiling(side, processor.size("min_tiles"), most, tolerance, thumbnail)
