from tests.support.checkpoints import VOCAB
from tests.vision.kits import Kit

_PAD = "<|image_pad|>"


def _inputs(folder, tokenizer, text, pictures):
    """The whole processor needs torchvision, for video, so the placeholders are repeated here."""
    from transformers import Qwen2VLImageProcessorPil

    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    first, *rest = text.split(_PAD)
    counts = (pixels["image_grid_thw"].prod(-1) // 4).tolist()
    text = first + "".join(_PAD * count + after for count, after in zip(counts, rest, strict=True))
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    masks = {"attention_mask": ids * 0 + 1, "mm_token_type_ids": (ids == VOCAB).int()}
    return {"input_ids": ids, **masks, **pixels}


def _adjust(model):
    """As drawn, a patch's own values would drown its position and all that the layers add."""
    tower = model.model.visual
    kernel = tower.patch_embed.proj.weight.data
    kernel /= kernel[0, ..., 0].numel() ** 0.5
    if hasattr(tower, "pos_embed"):
        tower.pos_embed.weight.data *= 4


def _kit(text_family, sections, tower, processor, **text):
    # With so low a base every frequency turns within a picture, so one on the wrong axis shows.
    rope = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": sections}
    sizes = {"intermediate_size": 100, "num_heads": 2, "patch_size": 7, "out_hidden_size": 64}
    return Kit(
        text_family=text_family,
        tokens=(_PAD, "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
        in_template=f"<|vision_start|>{_PAD}<|vision_end|>",
        config={
            "image_token_id": VOCAB,
            "video_token_id": VOCAB + 1,
            "vision_start_token_id": VOCAB + 2,
            "vision_end_token_id": VOCAB + 3,
            "vision_config": sizes | tower,
        },
        processor={"patch_size": 7, "merge_size": 2, "temporal_patch_size": 2, **processor},
        inputs=_inputs,
        text={"rope_parameters": rope, **text},
        adjust=_adjust,
    )


# Heads of 72. One test picture is shrunk to 4 by 10 tokens, and the other enlarged to 8 by 5.
_TOWER = {"hidden_size": 144, "depth": 2, "num_position_embeddings": 144}
_SIZE = {"shortest_edge": 6000, "longest_edge": 9000}
_PROCESSOR = {"size": _SIZE, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
# Out of order, with the last layer, and one past the depth.
_DEEP = _TOWER | {"depth": 3, "deepstack_visual_indexes": [2, 5, 0]}
# Heads of 80. Windows of 3 by 3 tokens are ragged on both edges of both pictures.
_WINDOWED = {"hidden_size": 160, "depth": 3, "window_size": 42, "fullatt_block_indexes": [1]}
_OLD_PROCESSOR = {"min_pixels": 6000, "max_pixels": 9000}

KITS = {
    "qwen2_5_vl": _kit("qwen2_5_vl_text", [2, 3, 3], _WINDOWED, _OLD_PROCESSOR),
    "qwen3_5": _kit("qwen3_5_text", [4, 2, 2], _TOWER, _PROCESSOR, partial_rotary_factor=0.5),
    "qwen3_5_moe": _kit("qwen3_5_moe_text", [2, 1, 1], _TOWER, _PROCESSOR),
    "qwen3_vl": _kit("qwen3_vl_text", [9, 4, 3], _DEEP, _PROCESSOR, num_hidden_layers=3),
    "qwen3_vl_moe": _kit("qwen3_vl_moe_text", [4, 2, 2], _DEEP, _PROCESSOR),
}
