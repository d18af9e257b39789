"""LLaVA: a row for each patch of CLIP, SigLIP or Pixtral."""

from dataclasses import replace

from qiln.models.config import Config
from qiln.models.spec import ModelSpec
from qiln.models.towers import parts as towers
from qiln.models.towers import projector
from qiln.models.towers.clip import square_tower
from qiln.models.towers.pixtral import pixtral_tower
from qiln.models.towers.spec import Merge, Seeing

_TOWERS = {"clip_vision_model": "clip", "siglip_vision_model": "siglip", "pixtral": "pixtral"}
_UNUSED = "post_layernorm", "head", "embeddings.position_ids"


def llava(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(vision_feature_layer=-2, vision_feature_select_strategy="default")
    config.set_defaults(multimodal_projector_bias=True)
    vision, processor = config.section("vision_config"), towers.processor_of(config)
    vision.set_defaults(model_type="clip_vision_model")
    kind, root = vision.choice("model_type", _TOWERS), projector.TOWER
    placeholder = projector.placeholder(config, text, 32000)
    if kind == "pixtral":
        if config.get("vision_feature_select_strategy") != "full":
            config.refuse("vision_feature_select_strategy", "Pixtral's must be 'full'")
        tower = pixtral_tower(vision, processor, "pixtral", placeholder, join=1)
    else:
        processor.require("image_token", "<image>")
        first_row = config.choice("vision_feature_select_strategy", {"default": 1, "full": 0})
        tower = square_tower(vision, processor, kind, root, placeholder, first_row)
        tower = replace(tower, unused=tuple(f"{root}.{module}" for module in _UNUSED))
    tower = replace(tower, pictures=replace(tower.pictures, adds_bos=True))
    return projector.projected(config, text, tower, (Merge(1),))
