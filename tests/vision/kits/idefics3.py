from tests.support.checkpoints import VOCAB
from tests.vision.kits import Kit

_PLACES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def _inputs(folder, tokenizer, text, pictures):
    from transformers import Idefics3ImageProcessorPil, Idefics3Processor

    pixels = Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = Idefics3Processor(pixels, tokenizer, image_seq_len=4)
    return processor(text=text, images=[pictures], add_special_tokens=False, return_tensors="pt")


_KIT = Kit(
    text_family="llama",
    tokens=("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_PLACES),
    in_template="<image>",
    config={
        "image_token_id": VOCAB,
        "scale_factor": 2,
        "vision_config": {
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        },
    },
    processor={
        "size": {"longest_edge": 96},
        "max_image_size": {"longest_edge": 32},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.25, 0.2],
    },
    inputs=_inputs,
)
KITS = {"idefics3": _KIT, "smolvlm": _KIT}
