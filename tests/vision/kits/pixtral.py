from tests.support.checkpoints import VOCAB
from tests.vision.kits import Kit

TOKENS = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
TOWER = {
    "model_type": "pixtral",
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "head_dim": 24,
    "image_size": 112,
    "patch_size": 7,
    "hidden_act": "silu",
    "rope_theta": 50.0,  # low, so that the slow frequencies turn too
}
# It shrinks the wide picture and not the tall one, and gives both an odd number of patches a side.
PROCESSOR = {"size": {"longest_edge": 104}, "patch_size": 7}


def pixtral_inputs(folder, tokenizer, text, pictures, join=2):
    """PixtralProcessor needs torchvision, so its rows of tokens are written here."""
    from transformers import PixtralImageProcessorPil

    processor = PixtralImageProcessorPil.from_pretrained(folder)
    pixels = processor(pictures, patch_size=7 * join, return_tensors="pt")
    grids = (pixels["image_sizes"] // (7 * join)).tolist()
    first, *rest = text.split("[IMG]")
    for (rows, columns), after in zip(grids, rest, strict=True):
        first += "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]" + after
    return {**tokenizer(first, add_special_tokens=False, return_tensors="pt"), **pixels}


def _lighton_inputs(folder, tokenizer, text, pictures):
    from transformers import LightOnOcrProcessor, PixtralImageProcessorPil

    names = "image_token", "image_break_token", "image_end_token"
    for index, name in enumerate(names):
        setattr(tokenizer, name, _LIGHTON_TOKENS[index])
        setattr(tokenizer, f"{name}_id", VOCAB + index)
    pixels = PixtralImageProcessorPil.from_pretrained(folder)
    processor = LightOnOcrProcessor(pixels, tokenizer, patch_size=7)
    return processor(text=text, images=pictures, add_special_tokens=False, return_tensors="pt")


_LIGHTON_TOKENS = "<|image_pad|>", "<|vision_pad|>", "<|vision_end|>"
KITS = {
    "mistral3": Kit(
        text_family="mistral",
        tokens=TOKENS,
        in_template="[IMG]",
        config={"image_token_index": VOCAB, "vision_config": TOWER},
        processor=PROCESSOR,
        inputs=pixtral_inputs,
        text={"sliding_window": None},
    ),
    "lighton_ocr": Kit(
        text_family="qwen3",
        tokens=_LIGHTON_TOKENS,
        in_template="<|image_pad|>",
        config={"image_token_id": VOCAB, "vision_config": TOWER},
        processor=PROCESSOR,
        inputs=_lighton_inputs,
    ),
}
