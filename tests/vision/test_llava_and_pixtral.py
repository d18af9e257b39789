"""The other forms of these families, their published spellings, and their pixels."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from qiln.checkpoint.layout import IMAGE_PROCESSOR
from qiln.media.families import family_of
from qiln.media.tiles import Rows
from qiln.models import translate
from tests.models.editing import edit_config, edit_tensors
from tests.models.stepping import open_model
from tests.support.oracle import assert_logits_match
from tests.vision.kits import (
    asking,
    every_kit,
    picture,
    pixtral,
    reference_chat_logits,
    seeing_checkpoint,
)
from tests.vision.kits.llava import TOWER

MESSAGES = asking(picture(150, 70), " or ", picture(60, 101), "Which is the brighter?")
LLAVA = every_kit()["llava"]
_ALL_OF_THE_LAST = {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
_SIGLIP = {**TOWER, "model_type": "siglip_vision_model", "image_size": 43}
OTHER_TOWERS = {
    "siglip": replace(
        LLAVA,
        config=LLAVA.config | _ALL_OF_THE_LAST | {"vision_config": _SIGLIP},
        processor={
            "image_processor_type": "SiglipImageProcessor",
            "size": {"height": 43, "width": 43},
        },
    ),
    "pixtral": replace(
        LLAVA,
        tokens=pixtral.TOKENS,
        in_template="[IMG]",
        config=LLAVA.config | _ALL_OF_THE_LAST | {"vision_config": pixtral.TOWER},
        processor=pixtral.PROCESSOR,
        inputs=partial(pixtral.pixtral_inputs, join=1),
    ),
}


@pytest.mark.parametrize("tower", OTHER_TOWERS)
def test_llava_with_another_tower(tower, tmp_path):
    folder = seeing_checkpoint(tmp_path, "llava", OTHER_TOWERS[tower])
    want = reference_chat_logits(folder, MESSAGES, kit=OTHER_TOWERS[tower])
    with open_model(folder, ctx_len=512) as llm:
        assert_logits_match(llm.logits(MESSAGES), want)


def test_llava_as_published_and_its_last_layer_is_not_packed(tmp_path, capsys):
    folder = seeing_checkpoint(tmp_path, "llava")
    want = reference_chat_logits(folder, MESSAGES)

    def published(tensors):
        rest = {key: key.partition("vision_tower.")[2] for key in tensors}
        old = "vision_tower.vision_model"
        names = {k: f"{old}.{x.removeprefix('vision_model.')}" if x else k for k, x in rest.items()}
        buffer = {f"{old}.embeddings.position_ids": np.arange(26)[None]}
        return {names[key]: each for key, each in tensors.items()} | buffer

    template = folder / "chat_template.jinja"  # the tokenizer adds BOS in its place
    template.write_text(template.read_text().replace("{{ bos_token }}", ""))
    with open_model(edit_tensors(folder, published), ctx_len=512) as llm:
        assert_logits_match(llm.logits(MESSAGES), want)
        layers = {site.name.split(".")[2] for site in llm.info.sites if "n.layers" in site.name}
    assert layers == {"0", "1"}
    assert "vision_tower.encoder.layers.2, vision_tower.post_layernorm" in capsys.readouterr().err


def test_lighton_ocr_was_published_as_mistral3(tmp_path):
    folder = seeing_checkpoint(tmp_path, "lighton_ocr")
    want = reference_chat_logits(folder, MESSAGES)
    edit_config(folder, model_type="mistral3", architectures=["LightOnOCRForConditionalGeneration"])
    with open_model(folder, ctx_len=512) as llm:
        assert_logits_match(llm.logits(MESSAGES), want)


def _translated(family, processor, **changes):
    kit = every_kit()[family]
    config = {"model_type": family, "text_config": {"vocab_size": 400}, **kit.config, **changes}
    return translate(config | {IMAGE_PROCESSOR: kit.processor | processor})


def _tile(translation, given, most_pixels=2**20):
    family, settings = family_of(translation.tower.pictures)
    pieces = family.arrange(given, settings, most_pixels)
    return next(each.tile for each in pieces if isinstance(each, Rows)), settings


@pytest.mark.parametrize(
    ("family", "name", "processor", "keywords"),
    [
        ("mistral3", "Pixtral", {}, {"patch_size": 14}),
        ("mistral3", "Pixtral", {"size": {"height": 60, "width": 150}}, {"patch_size": 14}),
        ("lighton_ocr", "Pixtral", {}, {}),
        ("lighton_ocr", "Pixtral", {"patch_size": 14}, {}),
        ("llava", "CLIP", {}, {}),
        ("llava", "CLIP", {"size": 40, "crop_size": 40, "resample": 2, "do_pad": True}, {}),
        ("llava", "Llava", {"do_pad": True}, {}),
        ("llava", "Siglip", {"size": {"height": 40, "width": 40}}, {}),
    ],
)
def test_pixels_are_those_of_transformers(family, name, processor, keywords):
    import transformers

    processor = {**processor, "image_processor_type": f"{name}ImageProcessor"}
    settings = json.loads(json.dumps(every_kit()[family].processor | processor))
    oracle = getattr(transformers, f"{name}ImageProcessorPil").from_dict(settings)
    translation = _translated(family, processor)
    for size in np.random.default_rng(0).integers(45, 230, (12, 2)).tolist():
        tile, ours = _tile(translation, picture(*size))
        want = np.asarray(oracle(picture(*size), **keywords)["pixel_values"][0]).transpose(1, 2, 0)
        np.testing.assert_allclose(ours.scaling.floats(tile.pixels), want, atol=1e-6)
        assert tile.patches <= translation.tower.most_patches


@pytest.mark.parametrize("family", ["mistral3", "lighton_ocr"])
@pytest.mark.parametrize("size", [(1, 1), (9000, 1), (2, 700), (333, 334), (101, 47)])
def test_any_shape_keeps_within_the_budget(family, size):
    for most_pixels in (1, 900, 3000, 7777):
        tile, _ = _tile(_translated(family, {}), picture(*size), most_pixels)
        assert 4 <= tile.patches <= max(most_pixels // 49 // 4, 1) * 4


@pytest.mark.parametrize("processor", [{}, {"image_processor_type": "LlavaImageProcessor"}])
def test_a_thin_strip_is_not_blown_up(processor):
    from PIL import Image

    strip = Image.new("RGB", (3_000_000, 1), (9, 99, 199))
    tile, _ = _tile(_translated("llava", {**processor, "do_pad": True}), strip)
    colour = (122, 116, 104) if processor else (9, 99, 199)
    assert np.abs(tile.pixels.astype(int) - colour).max() <= 1


@pytest.mark.parametrize(
    ("family", "processor", "config"),
    [
        ("llava", {}, {"vision_feature_layer": [-1, -2]}),
        ("llava", {"do_resize": False}, {}),
        ("llava", {"crop_size": 32}, {}),
        ("llava", {"image_processor_type": "LlavaNextImageProcessor"}, {}),
        ("mistral3", {"do_center_crop": True}, {}),
        ("mistral3", {"spatial_merge_size": 3}, {}),
        ("mistral3", {"image_break_token": "\n"}, {}),
        ("lighton_ocr", {"patch_size": 10}, {}),
        ("lighton_ocr", {}, {"projector_hidden_act": "silu"}),
    ],
)
def test_a_setting_that_is_not_applied_is_named(family, processor, config):
    translation = _translated(family, processor, **config)
    assert translation.tower is None
    assert next(iter(processor | config)) in translation.no_pictures
