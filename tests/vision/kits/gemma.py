from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from tests.support.checkpoints import VOCAB
from tests.vision.kits import Kit
from tests.vision.on_pillow import processor_class

_TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
_GEMMA3_TOKENS = "<image_soft_token>", "<start_of_image>", "<end_of_image>"
_GEMMA4_TOKENS = "<|image|>", "<|image>", "<image|>"


def _name_tokens(tokenizer, tokens):
    names = "image_token", "boi_token", "eoi_token"
    tokenizer._set_model_specific_special_tokens(dict(zip(names, tokens, strict=True)))


def _gemma3_inputs(folder, tokenizer, text, pictures):
    from transformers import Gemma3ImageProcessorPil, Gemma3Processor

    _name_tokens(tokenizer, _GEMMA3_TOKENS)
    pixels = Gemma3ImageProcessorPil.from_pretrained(folder)
    processor = Gemma3Processor(pixels, tokenizer, image_seq_length=16)
    return processor(text=text, images=[pictures], add_special_tokens=False, return_tensors="pt")


def _gemma4_inputs(folder, tokenizer, text, pictures, pixels=None):
    """Gemma4Processor cannot be made without torchvision, for its videos."""
    from transformers import Gemma4ImageProcessorPil

    pixels = (pixels or Gemma4ImageProcessorPil).from_pretrained(folder)
    inputs = dict(pixels(pictures, return_tensors="pt"))
    first, *rest = text.split("<|image|>")
    for count, after in zip(inputs.pop("num_soft_tokens_per_image"), rest, strict=True):
        first += f"<|image>{'<|image|>' * int(count)}<image|>{after}"
    inputs |= tokenizer(first, add_special_tokens=False, return_tensors="pt")
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == VOCAB).long()}


def _unified_inputs(folder, tokenizer, text, pictures):
    pixels = processor_class("gemma4_unified", "Gemma4UnifiedImageProcessor")
    return _gemma4_inputs(folder, tokenizer, text, pictures, pixels)


@contextmanager
def _with_masks_of_the_static_cache():
    """Otherwise `forward` also opens full layers, and lifts the window, unlike Google's code."""
    from transformers.models.gemma4_unified import modeling_gemma4_unified as modeling

    usual = modeling.create_masks_for_generate

    def masks(**given):
        spans = "block_sequence_ids" in given
        return (modeling.create_masks_for_vision_model if spans else usual)(**given)

    with patch.object(modeling, "create_masks_for_generate", masks):
        yield


def _redraw(model):
    import torch

    generator = torch.Generator().manual_seed(1)

    def noise(like):
        return torch.randn(like.shape, generator=generator)

    for name, tensor in model.state_dict().items():
        own = name.rpartition(".")[2]
        if own in ("input_min", "input_max", "output_min", "output_max"):
            # Tight, and lopsided. Some are left infinite, and k_proj clamps as q_proj does.
            if "1.mlp.up_proj" not in name and "0.self_attn.o_proj.output_max" not in name:
                size = (
                    1.5 if "q_proj.in" in name or "k_proj.in" in name else 1.4 + noise(tensor) / 5
                )
                tensor.fill_(size * 1.2 if own.endswith("max") else -size)
        elif own == "std_bias":
            tensor.copy_(5 * noise(tensor))
        elif own == "std_scale":
            tensor.copy_(0.1 + 0.03 * noise(tensor))
        elif own in ("position_embedding_table", "pos_embedding"):
            tensor.copy_(0.5 * noise(tensor))
        elif "vision_tower" in name and name.endswith("q_norm.weight"):
            tensor *= 1.4 * len(tensor) ** -0.5  # nothing else scales the scores


_GEMMA3 = Kit(
    text_family="gemma3_text",
    tokens=_GEMMA3_TOKENS,
    in_template="<start_of_image>",
    config={
        "image_token_index": VOCAB,
        "mm_tokens_per_image": 16,  # twice the window
        "vision_config": {**_TOWER, "num_attention_heads": 2, "image_size": 48, "patch_size": 4},
    },
    processor={
        "size": {"height": 48, "width": 48},
        "do_pan_and_scan": None,
        "image_seq_length": 16,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.25, 0.2],
    },
    inputs=_gemma3_inputs,
)
_GEMMA4_TOWER = {
    **_TOWER,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 72,
    "patch_size": 4,
    "position_embedding_size": 210,
}
_GEMMA4 = Kit(
    text_family="gemma4_text",
    tokens=_GEMMA4_TOKENS,
    in_template="<|image|>",
    config={
        "image_token_id": VOCAB,
        "vision_config": {**_GEMMA4_TOWER, "use_clipped_linears": True, "standardize": True},
    },
    processor={"patch_size": 4, "max_soft_tokens": 70},
    inputs=_gemma4_inputs,
    text={"vocab_size_per_layer_input": VOCAB + 3, "use_bidirectional_attention": "vision"},
    adjust=_redraw,
)
# Causal in a picture too, as E2B is; and with neither clamps nor standardising.
PLAIN_GEMMA4 = replace(
    _GEMMA4,
    config={"image_token_id": VOCAB, "vision_config": _GEMMA4_TOWER},
    text={"vocab_size_per_layer_input": VOCAB + 3},
)
_EMBEDDER = {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70}
_UNIFIED = replace(
    _GEMMA4,
    text_family="gemma4_unified_text",
    config={"image_token_id": VOCAB, "vision_config": _EMBEDDER},
    inputs=_unified_inputs,
    text={},
    oracle=_with_masks_of_the_static_cache,
)
KITS = {"gemma3": _GEMMA3, "gemma4": _GEMMA4, "gemma4_unified": _UNIFIED}
