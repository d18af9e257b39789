"""What sets Gemma's and LFM2-VL's towers apart, beyond the parity of every family."""

import copy
import functools
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from qiln import LLM
from qiln.errors import RequestError
from qiln.media.families import family_of
from qiln.media.tiles import Rows
from qiln.models import translate
from tests.models.stepping import open_model
from tests.support.oracle import assert_logits_differ, assert_logits_match, reference_model
from tests.vision.kits import (
    asking,
    picture,
    reference_chat_logits,
    reference_inputs,
    seeing_checkpoint,
)
from tests.vision.kits.gemma import PLAIN_GEMMA4

GEMMAS = "gemma3", "gemma4", "gemma4_unified"
FAMILIES = *GEMMAS, "lfm2_vl"
MESSAGES = asking("Look at ", picture(90, 50), " and tell me what you see in it.")
SIZES = {"ctx_len": 256, "prefill_chunk": 8}  # a two-way span is longer


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda name: seeing_checkpoint(tmp_path_factory.mktemp(name), name))


def _translated(folder, **processor):
    config, own = (
        json.loads((folder / name).read_text())
        for name in ("config.json", "preprocessor_config.json")
    )
    return translate({**config, "image_processor": own | processor})


def _copy(folder, to, change):
    shutil.copytree(folder, to, dirs_exist_ok=True)
    save_file(change(load_file(to / "model.safetensors")), to / "model.safetensors")
    return to


def _oracle_pictures(family, inputs):
    """[height, width, 3] for each input of the tower, with the values that its matrix meets."""
    values = inputs["pixel_values"].numpy()
    if family == "gemma3":
        yield from values.transpose(0, 2, 3, 1)
        return
    lfm, side = family == "lfm2_vl", round((values.shape[2] / 3) ** 0.5)
    grids = inputs["spatial_shapes"] if lfm else inputs["image_position_ids"].amax(1).flip(1) + 1
    for patches, (rows, columns) in zip(values, grids.tolist(), strict=True):
        grid = patches[: rows * columns].reshape(rows, columns, side, side, 3).swapaxes(1, 2)
        whole = grid.reshape(rows * side, columns * side, 3)
        yield 2 * (whole - 0.5) if family == "gemma4" else whole


@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_and_tokens_are_the_processors(made, family):
    from tokenizers import Tokenizer

    folder = made(family)
    info = _translated(folder).tower.pictures
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    module, settings = family_of(info)
    sizes = [(5, 7), (201, 7), (11, 190), (96, 96), (144, 144)]
    sizes += [(900, 5), (6, 700)] if family != "lfm2_vl" else []  # its processor fails on those
    sizes += np.random.default_rng(0).integers(13, 200, (14, 2)).tolist()
    pictures = [picture(*size) for size in sizes]
    want = reference_inputs(folder, asking(*pictures))
    pieces = [piece for each in pictures for piece in module.arrange(each, settings, 2**20)]
    tiles = [piece.tile for piece in pieces if isinstance(piece, Rows)]
    for tile, pixels in zip(tiles, _oracle_pictures(family, want), strict=True):
        np.testing.assert_allclose(settings.scaling.floats(tile.pixels), pixels, atol=1e-6)
    word = tokenizer.id_to_token(info.placeholder)
    text = "".join(word * piece.count if isinstance(piece, Rows) else piece for piece in pieces)
    assert tokenizer.encode(f"user: {text}\nassistant:").ids == want["input_ids"][0].tolist()


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_every_input_fits_the_graph_that_the_budget_gives(made, family):
    tower = _translated(made(family)).tower
    module, settings = family_of(tower.pictures)
    for size in (1, 1), (2000, 1), (1, 2000), (50, 47), (333, 500):
        for budget in 1, 300, 2400, 5000, 10**6:
            pieces = module.arrange(picture(*size), settings, budget)
            runs = [piece for piece in pieces if isinstance(piece, Rows)]
            for run in runs:
                patches, merge = run.tile.patches, run.tile.patches // run.count
                room = max(budget // tower.pictures.patch_pixels, merge)
                assert len(run.tile.inputs(run.tile.pixels)["rows"]) == patches
                assert 0 < patches <= min(room, tower.most_patches)
            assert sum(run.tile.pixels.size // 3 for run in runs[:-1]) <= budget


@pytest.mark.parametrize("family", GEMMAS)
def test_the_kits_would_notice_causal_attention_in_a_picture(made, family):
    import torch

    folder = made(family)
    inputs = reference_inputs(folder, MESSAGES)
    types = inputs.pop("token_type_ids" if family == "gemma3" else "mm_token_type_ids")
    assert types.sum() > reference_model(folder).config.text_config.sliding_window
    with torch.no_grad():
        causal = reference_model(folder)(**inputs, use_cache=False).logits[0].numpy()
    assert_logits_differ(causal, reference_chat_logits(folder, MESSAGES))


def test_gemma4_that_is_causal_and_has_no_clamps_matches(tmp_path):
    folder = seeing_checkpoint(tmp_path, "gemma4", PLAIN_GEMMA4)
    with open_model(folder, **SIZES) as llm:
        assert not llm.info.pictures.two_way
        assert_logits_match(llm.logits(MESSAGES), reference_chat_logits(folder, MESSAGES))


@pytest.mark.parametrize(
    ("ending", "value"),
    [("input_max", np.inf), ("output_min", -np.inf), ("std_bias", 0), ("_table", 1)],
)
def test_the_kit_would_notice_a_lost_tensor_of_gemma4(made, tmp_path, ending, value):
    def blanked(tensors):
        return {k: np.full_like(v, value) if k.endswith(ending) else v for k, v in tensors.items()}

    folders = made("gemma4"), _copy(made("gemma4"), tmp_path, blanked)
    assert_logits_differ(*(reference_chat_logits(each, MESSAGES) for each in folders))


def test_adapters_fit_inside_the_clamps_and_read_the_pad_token_for_a_picture(made, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import set_seed

    folder = made("gemma4")
    set_seed(0)
    targets = ["embed_tokens_per_layer", "linear", "embedding_projection"]
    settings = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    tuned = get_peft_model(copy.deepcopy(reference_model(folder)), settings)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    want = reference_chat_logits(folder, MESSAGES, tmp_path)
    assert_logits_differ(want, reference_chat_logits(folder, MESSAGES))
    with open_model(folder, **SIZES, adapters={"tuned": tmp_path}) as llm:
        assert_logits_match(llm.logits(MESSAGES, adapter="tuned"), want)


def test_crossed_clamps_are_named(made, tmp_path):
    key = "model.vision_tower.encoder.layers.0.mlp.down_proj.input_min"
    _copy(made("gemma4"), tmp_path, lambda tensors: tensors | {key: np.array(9, np.float32)})
    with open_model(tmp_path, **SIZES) as llm, pytest.raises(RequestError, match=key):
        llm.chat(MESSAGES)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_alone_has_the_same_bits_as_without_a_tower(made, family, tmp_path):
    shutil.copytree(made(family), tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").unlink()
    text = "Nothing to see here, though this is longer than a window."
    # Left to choose, a model may take more bits for the sake of its answers about pictures.
    options = {**SIZES, "weights": "q6"}
    with LLM(made(family), **options) as seeing, LLM(tmp_path, **options) as blind:
        assert seeing.info.pictures and not blind.info.pictures
        np.testing.assert_array_equal(seeing.logits(text), blind.logits(text))


@pytest.mark.parametrize(
    ("family", "spellings"),
    [
        ("gemma3", {".vision_model.": ".", "vision_tower.": "vision_tower.vision_model."}),
        ("lfm2_vl", {".vision_model.": ".", "vision_tower.": "vision_tower.vision_model."}),
        (
            "gemma4_unified",
            {"vision_embedder.": "embed_vision.", ".embedding_": ".multimodal_embedder.embedding_"},
        ),
    ],
)
def test_either_spelling_of_the_tensors_loads(made, tmp_path, family, spellings):
    def respelt(tensors):
        names = list(tensors)
        for old, new in spellings.items():
            names = [name.replace(old, new) for name in names]
        assert names != list(tensors)
        return dict(zip(names, tensors.values(), strict=True))

    with open_model(_copy(made(family), tmp_path, respelt), **SIZES) as llm:
        assert_logits_match(llm.logits(MESSAGES), reference_chat_logits(made(family), MESSAGES))


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("gemma3", "do_pan_and_scan", True),
        ("gemma3", "size", {"height": 48, "width": 32}),
        ("gemma3", "image_seq_length", 256),
        *((family, "do_resize", False) for family in GEMMAS),
        ("gemma4", "pooling_kernel_size", 2),
        ("gemma4_unified", "patch_size", 16),
        ("lfm2_vl", "use_image_special_tokens", False),
        ("lfm2_vl", "tile_size", 50),
    ],
)
def test_a_setting_that_is_not_applied_is_named(made, family, setting, value):
    translation = _translated(made(family), **{setting: value})
    assert translation.tower is None
    assert f"preprocessor_config.json has {setting} = " in translation.no_pictures


_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}


@pytest.mark.parametrize(
    ("family", "vision", "processor", "tokens"),
    [
        (
            "gemma3",
            {**_SIGLIP, "image_size": 896, "patch_size": 14, "vision_use_head": False},
            {"size": {"height": 896, "width": 896}, "do_pan_and_scan": None, "resample": 2},
            [256],
        ),
        ("gemma4", {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}, {}, [266]),
        ("gemma4_unified", {"model_patch_size": 48}, {"size": None}, [266]),
        ("lfm2_vl", _SIGLIP, {"size": {"height": 512, "width": 512}}, [256] * 4 + [234]),
    ],
)
def test_a_photo_at_full_size(family, vision, processor, tokens):
    config = {"text_config": {"num_hidden_layers": 6}, "vision_config": vision}
    translation = translate({"model_type": family, "image_processor": processor, **config})
    assert not translation.no_pictures
    module, settings = family_of(translation.tower.pictures)
    pieces = module.arrange(picture(1200, 900), settings, 2**20)
    assert [piece.count for piece in pieces if isinstance(piece, Rows)] == tokens
