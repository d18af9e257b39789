import json

from tests.support.checkpoints import VOCAB
from tests.vision.kits import Kit

TOWER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 40,
    "patch_size": 8,
}


def image_processor(folder):
    """The Pillow form of the class that the checkpoint names."""
    import transformers

    name = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    return getattr(transformers, f"{name}Pil").from_pretrained(folder)


def _inputs(folder, tokenizer, text, pictures):
    from transformers import AutoConfig, LlavaProcessor

    config = AutoConfig.from_pretrained(folder)
    processor = LlavaProcessor(
        image_processor(folder),
        tokenizer,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=int(config.vision_config.model_type == "clip_vision_model"),
    )
    return processor(text=text, images=pictures, add_special_tokens=False, return_tensors="pt")


KITS = {
    "llava": Kit(
        text_family="llama",
        tokens=("<image>",),
        in_template="<image>\\n",
        config={"image_token_index": VOCAB, "vision_config": TOWER},
        processor={
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 43},
            "crop_size": {"height": 40, "width": 40},
        },
        inputs=_inputs,
    )
}
