"""Idefics 3 and SmolVLM: SigLIP on square tiles, whose patches are joined and projected."""

from qiln.info import PictureInfo
from qiln.media.families.idefics3 import Settings
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.spec import ModelSpec
from qiln.models.towers import parts as towers
from qiln.models.towers.spec import AddPositions, Merge, Normalize, Project, Seeing, TowerSpec

_ROOT = "model.vision_model"


def idefics3(config: Config, text: ModelSpec) -> Seeing:
    config.set_defaults(scale_factor=2, image_token_id=128257)
    vision, processor = config.section("vision_config"), towers.processor_of(config)
    vision.set_defaults(hidden_size=1152, intermediate_size=3072, num_hidden_layers=12)
    vision.set_defaults(num_attention_heads=16, image_size=224, patch_size=32)
    vision.set_defaults(hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6)
    vision.require("num_channels", 3)
    width, tile = vision.size("hidden_size"), vision.size("image_size", most=4096)
    patch = vision.divisor("patch_size", tile, "pixels of a tile's side")
    join = config.divisor("scale_factor", tile // patch, "patches of a tile's side")
    patches, norm = (tile // patch) ** 2, parts.layer_norm(vision, "layer_norm_eps")

    processor.set_defaults(do_resize=True, do_image_splitting=True)
    processor.set_defaults(size={"longest_edge": 1456}, max_image_size={"longest_edge": 364})
    processor.section("max_image_size").require("longest_edge", tile)
    processor.require("image_seq_len", patches // join**2)
    resizes = processor.flag("do_resize")
    settings = Settings(
        scaling=towers.scaling(processor, resample=1),
        longest_edge=processor.section("size").size("longest_edge") if resizes else None,
        splits=processor.flag("do_image_splitting"),
        tile=tile,
        patch=patch,
        join=join,
    )
    placeholder = config.size("image_token_id", least=0, most=text.vocab_size - 1)
    tower = TowerSpec(
        pictures=PictureInfo("idefics3", towers.stored(settings), placeholder),
        patch_width=3 * patch**2,
        most_patches=patches,
        before=(
            towers.patch_convolution(f"{_ROOT}.embeddings.patch_embedding", width, patch),
            AddPositions(f"{_ROOT}.embeddings.position_embedding", patches),
        ),
        layers=towers.vit_layers(vision, norm),
        names=towers.vit_names(_ROOT),
        after=(
            Normalize(f"{_ROOT}.post_layernorm", norm),
            Merge(join**2),
            Project("model.connector.modality_projection.proj", text.width, bias=False),
        ),
    )
    return Seeing(tower, text)
