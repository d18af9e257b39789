from tests.support.checkpoints import VOCAB
from tests.vision.kits import Kit
from tests.vision.on_pillow import processor_class

_PLACES = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 7) for column in range(1, 7)]


def _inputs(folder, tokenizer, text, pictures):
    from transformers.models.lfm2_vl.processing_lfm2_vl import Lfm2VlProcessor

    pixels = processor_class("lfm2_vl", "Lfm2VlImageProcessor").from_pretrained(folder)
    return Lfm2VlProcessor(pixels, tokenizer)(text=text, images=[pictures], return_tensors="pt")


# Of the usual two pictures the wide one is tiled. The tall one stays whole, and for it the table
# of positions shrinks along one side and grows along the other.
_KIT = Kit(
    text_family="lfm2",
    tokens=("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *_PLACES),
    in_template="<image>",
    config={
        "image_token_id": VOCAB,
        "projector_hidden_size": 96,
        "vision_config": {
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "patch_size": 8,
            "num_patches": 49,
        },
    },
    processor={
        "encoder_patch_size": 8,
        "tile_size": 48,
        "max_tiles": 6,
        "min_image_tokens": 6,
        "max_image_tokens": 16,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.25, 0.2],
    },
    inputs=_inputs,
)
KITS = {"lfm2_vl": _KIT}
