"""The towers of CLIP and SigLIP, which take one square, and that of SigLIP 2's NaFlex."""

import math

from qiln.info import PictureInfo
from qiln.media.antialias import taps_needed
from qiln.media.families import siglip2
from qiln.media.families.clip import Settings
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.towers import parts as towers
from qiln.models.towers.spec import AddPositions, Normalize, Project, Step, TowerSpec

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LONGEST_SIDE = 2**13


def set_defaults(config: Config, kind: str) -> None:
    """Those that the texts' and the pictures' halves of a model share."""
    config.set_defaults(hidden_size=768, intermediate_size=3072, num_hidden_layers=12)
    config.set_defaults(num_attention_heads=12, hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6)
    if kind == "clip":
        config.set_defaults(hidden_act="quick_gelu", layer_norm_eps=1e-5)


def square_tower(
    vision: Config,
    processor: Config,
    kind: str,
    root: str,
    placeholder: int = 0,
    first_row: int = 0,
) -> TowerSpec:
    """Up to its last layer. `kind` is "clip" or "siglip"."""
    is_clip = kind == "clip"
    set_defaults(vision, kind)
    vision.set_defaults(image_size=224, patch_size=32 if is_clip else 16)
    vision.require("num_channels", 3)
    width, side = vision.size("hidden_size"), vision.size("image_size", most=_LONGEST_SIDE)
    patch, norm = vision.size("patch_size", most=side), parts.layer_norm(vision, "layer_norm_eps")
    patches, embeddings = (side // patch) ** 2 + is_clip, f"{root}.embeddings"
    class_token = f"{embeddings}.class_embedding" if is_clip else ""
    before: tuple[Step, ...] = (
        towers.patch_convolution(f"{embeddings}.patch_embedding", width, patch, bias=not is_clip),
        AddPositions(f"{embeddings}.position_embedding", patches, class_token=class_token),
    )
    settings = _settings(processor, kind, side, patch, first_row)
    return TowerSpec(
        pictures=PictureInfo("clip", towers.stored(settings), placeholder),
        patch_width=3 * patch**2,
        most_patches=patches,
        before=(*before, Normalize(f"{root}.pre_layrnorm", norm)) if is_clip else before,
        layers=towers.vit_layers(vision, norm),
        names=towers.vit_names(root),
        after=(),
    )


def flexible_tower(vision: Config, processor: Config, root: str) -> TowerSpec:
    """Up to its last layer."""
    set_defaults(vision, "siglip2")
    vision.set_defaults(patch_size=16, num_patches=256)
    vision.require("num_channels", 3)
    patch, table = vision.size("patch_size", most=256), vision.size("num_patches", most=2**12)
    if math.isqrt(table) ** 2 != table:
        vision.reject("num_patches", "a square")
    processor.set_defaults(patch_size=16, max_num_patches=256)
    processor.require("patch_size", patch)
    processor.require("do_resize", True)
    most = processor.size("max_num_patches", least=4, most=2**14)
    # A grid fills half of what is allowed, unless the picture is too small to be scaled so far.
    least = min((most - 1) // 2, math.floor(siglip2.LARGEST_SCALE / patch) ** 2)
    side, scaling = math.isqrt(table), towers.scaling(processor, resample=2)
    settings = siglip2.Settings(scaling, patch, most, side, taps_needed(side, max(least, 1)))
    return TowerSpec(
        pictures=PictureInfo("siglip2", towers.stored(settings), placeholder=0),
        patch_width=3 * patch**2,
        most_patches=most,
        before=(
            Project(f"{root}.embeddings.patch_embedding", vision.size("hidden_size"), exact=True),
            AddPositions(f"{root}.embeddings.position_embedding", table, settings.taps),
        ),
        layers=towers.vit_layers(vision, parts.layer_norm(vision, "layer_norm_eps")),
        names=towers.vit_names(root),
        after=(),
    )


def width_and_height(processor: Config, key: str) -> tuple[int, int]:
    """A lone number stands for both."""
    if not isinstance(processor.get(key), dict):
        return (processor.size(key, most=_LONGEST_SIDE),) * 2
    sides = processor.section(key)
    return sides.size("width", most=_LONGEST_SIDE), sides.size("height", most=_LONGEST_SIDE)


def _settings(processor: Config, kind: str, side: int, patch: int, first_row: int) -> Settings:
    """The processor's class gives the defaults, and need not be the tower's own."""
    processor.set_spellings(image_processor_type=("image_processor_type", "feature_extractor_type"))
    named = str(processor.get("image_processor_type") or kind).lower()
    style = named.partition("imageprocessor")[0].removesuffix("featureextractor")
    if style not in ("clip", "llava", "siglip"):
        processor.refuse("image_processor_type", "use that of CLIP, LLaVA or SigLIP")
    if style == "siglip":
        processor.set_defaults(size={"height": 224, "width": 224})
        scaling = towers.scaling(processor)
    else:
        processor.set_defaults(size=224, do_center_crop=True, crop_size=224)
        scaling = towers.scaling(processor, mean=CLIP_MEAN, std=CLIP_STD)
    processor.require("do_resize", True)
    processor.require("use_square_size", False)
    processor.require("pad_size")
    size, padding = _size(processor), None
    if style == "llava" and processor.flag("do_pad"):
        red, green, blue = (int(mean * 255) for mean in processor.numbers("image_mean", 3))
        padding = red, green, blue
    if processor.flag("do_center_crop"):
        least = size if isinstance(size, int) else min(size)
        if width_and_height(processor, "crop_size") != (side, side) or least < side:
            processor.refuse("crop_size", f"it must be the tower's {side}, and fit into `size`")
    elif size != (side, side) and not (padding and size == side):
        processor.refuse("size", f"without do_center_crop it must be the tower's {side} by {side}")
    return Settings(scaling, padding, size, side, patch, kind == "clip", first_row)


def _size(processor: Config) -> int | tuple[int, int]:
    if not isinstance(processor.get("size"), dict):
        shorter = processor.size("size", most=_LONGEST_SIDE)
        return (shorter, shorter) if processor.flag("default_to_square") else shorter
    size = processor.section("size")
    if size.get("shortest_edge") is None:
        return width_and_height(processor, "size")
    size.require("longest_edge")
    return size.size("shortest_edge", most=_LONGEST_SIDE)
