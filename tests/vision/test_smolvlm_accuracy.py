"""SmolVLM-256M in the default format against transformers, on pictures unlike calibration's."""

import functools

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from qiln import LLM, Sampling
from tests.support.oracle import mean_kl, reference_model
from tests.vision.kits import asking

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE = 512  # one tile a picture
MOST_TOKENS = 48


def page(colour):
    picture = Image.new("RGB", (TILE, 384), colour)
    return picture, ImageDraw.Draw(picture)


def sign():
    picture, pen = page("skyblue")
    pen.rectangle((0, 300, TILE, 384), "darkolivegreen")
    pen.rectangle((246, 200, 266, 340), "gray")
    pen.rounded_rectangle((70, 60, 442, 220), 16, "firebrick", "white", 5)
    pen.text((256, 140), "ROAD WORKS\nAHEAD", "white", ImageFont.load_default(48), "mm")
    return picture


def receipt():
    picture, pen = page("ivory")
    font = ImageFont.load_default(30)
    pen.text((256, 40), "HARBOUR CAFE", "black", font, "mm")
    rows = ("Coffee", "3.20"), ("Sandwich", "7.85"), ("Juice", "4.10"), ("TOTAL", "15.15")
    for index, (item, price) in enumerate(rows):
        pen.text((60, 100 + 60 * index), item, "black", font)
        pen.text((450, 100 + 60 * index), price, "black", font, "ra")
    return picture


def chart():
    picture, pen = page("white")
    font = ImageFont.load_default(24)
    pen.text((256, 24), "Fruit sold", "black", font, "mm")
    for index, (name, count) in enumerate((("Apples", 35), ("Pears", 80), ("Plums", 52))):
        middle, top = 110 + 146 * index, 330 - 3 * count
        pen.rectangle((middle - 45, top, middle + 45, 330), "steelblue")
        pen.text((middle, top - 16), str(count), "black", font, "mm")
        pen.text((middle, 352), name, "black", font, "mm")
    return picture


READINGS = [
    (sign, "What does the sign say?", "road works"),
    (receipt, "What is the total?", "15.15"),
    (chart, "Which fruit sold the most?", "pears"),
]


@functools.cache
def processor():
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    pixels = Idefics3ImageProcessorPil.from_pretrained(MODEL, size={"longest_edge": TILE})
    return Idefics3Processor(pixels, AutoTokenizer.from_pretrained(MODEL), image_seq_len=64)


def reference(picture, question):
    """The prompt's tokens, the greedy answer's, and the logits that chose them."""
    text = f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"
    inputs = processor()(text=text, images=[[picture]], return_tensors="pt")
    output = reference_model(MODEL).generate(
        **inputs,
        max_new_tokens=MOST_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt = inputs["input_ids"][0].tolist()
    logits = np.concatenate([each.numpy() for each in output.logits])
    return prompt, output.sequences[0, len(prompt) :].tolist(), logits


def test_it_reads_as_transformers_does_and_its_answers_are_close():
    wanted, got = [], []
    with LLM(MODEL, max_image_pixels=TILE**2) as llm:
        assert llm.package.details["formats"] == {"weights": "q6", "tower": "q6"}
        for draw, question, words in READINGS:
            for asked in (question, "Describe the picture in detail."):
                messages = asking(draw(), asked)
                prompt, answer, logits = reference(draw(), asked)
                text = llm.tokenizer.decode(answer).strip()
                if asked == question:
                    assert words in text.lower()
                    assert llm.chat(messages, Sampling(max_tokens=MOST_TOKENS)).text.strip() == text
                said = {"role": "assistant", "content": [{"type": "text", "text": text}]}
                tokens = prompt + answer[:-1]
                assert llm.check([*messages, said])[: len(tokens)] == tokens
                wanted.append(logits)
                got.append(llm.logits([*messages, said])[len(prompt) - 1 : len(tokens)])
    assert mean_kl(np.concatenate(wanted), np.concatenate(got)) <= 0.03
