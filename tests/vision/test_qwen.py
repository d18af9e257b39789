"""What Qwen's families have beyond the others: any size, M-RoPE, deepstack and windows."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from qiln import LLM, Sampling, pipeline
from qiln.checkpoint.layout import IMAGE_PROCESSOR
from qiln.info import VISION
from qiln.media.families import family_of
from qiln.models import translate
from qiln.options import Options
from qiln.runner import Chunk
from qiln.targets.cpu.run.runner import CpuRunner
from tests.models.editing import edit_config, edit_tensors, read_config
from tests.models.stepping import IDS, open_model
from tests.support.oracle import assert_logits_differ, assert_logits_match, logit_error
from tests.vision.kits import asking, every_kit, picture, reference_chat_logits, seeing_checkpoint

MESSAGES = asking("See ", picture(150, 70), " and say what is in it, and what is in it.")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: seeing_checkpoint(tmp_path_factory.mktemp(family), family))


def _translated(processor, family="qwen2_5_vl", **text):
    """With the published sizes, which are the defaults."""
    width = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
    return translate(
        {"model_type": family, "text_config": width | text, IMAGE_PROCESSOR: processor}
    )


def _arranged(processor, photo, budget):
    family, settings = family_of(_translated(processor).tower.pictures)
    (rows,) = family.arrange(photo, settings, budget)
    return rows.tile


@pytest.mark.parametrize(
    "processor",
    [
        {},
        {"min_pixels": 40_000, "max_pixels": 90_000, "resample": 2, "do_normalize": False},
        {"size": {"shortest_edge": 3000, "longest_edge": 9000}, "max_pixels": 20_000},
        {"size": {"min_pixels": 1, "max_pixels": 2}, "min_pixels": 3136, "max_pixels": 50_000},
    ],
)
def test_the_pixels_are_those_of_the_processor(processor):
    from transformers import Qwen2VLImageProcessorPil

    oracle = Qwen2VLImageProcessorPil(**json.loads(json.dumps(processor)))
    halves = [(70, 98), (126, 42)]  # of a token, which round to even
    odd = np.random.default_rng(0).integers(5, 500, (6, 2)).tolist()
    for size in [*halves, *odd, (3, 590), (1900, 10), (1, 1)]:
        photo = picture(*size)
        tile = _arranged(processor, photo, 2**20)
        want = oracle([photo], return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(tile.inputs(tile.pixels)["rows"], want, atol=1e-6)


@pytest.mark.parametrize("budget", [1, 28 * 28 * 7, 50_000, 2**24])
def test_a_picture_of_any_shape_fits_the_budget_and_the_tower(budget):
    processor = {"min_pixels": 45_000, "max_pixels": 60_000}
    most = min(max(budget // 14**2, 4), _translated(processor).tower.most_patches)
    for size in [(1, 1), (30_000, 1), (2, 9000), (211, 97), (640, 480)]:
        assert 0 < _arranged(processor, picture(*size), budget).patches <= most


@pytest.mark.parametrize(
    ("processor", "text", "named"),
    [
        ({"do_resize": False}, {}, "do_resize"),
        ({"merge_size": 3}, {}, "merge_size"),
        ({"patch_size": 16}, {}, "patch_size"),
        ({"size": {"height": 224, "width": 224}}, {}, "size.shortest_edge"),
        ({"image_processor_type": "SiglipImageProcessor"}, {}, "image_processor_type"),
        ({}, {"rope_parameters": {"mrope_section": [16, 16, 16]}}, "mrope_section"),
        ({}, {"rope_parameters": {"mrope_interleaved": True}}, "mrope_interleaved"),
    ],
)
def test_a_setting_that_is_not_applied_costs_the_pictures_by_name(processor, text, named):
    translation = _translated(processor, **text)
    assert translation.tower is None and named in translation.no_pictures


def _as_qwen2_5_was_published(folder):
    text = read_config(folder)["text_config"]
    rope = text.pop("rope_parameters")
    del text["model_type"], text["layer_types"]
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    edit_config(folder, "text_config", **text, rope_theta=rope["rope_theta"], rope_scaling=scaling)

    def renamed(key):
        return key.replace("model.visual", "visual").replace(".language_model", "")

    edit_tensors(folder, lambda all: {renamed(key): each for key, each in all.items()})


def _with_the_stacks_turned(folder):
    def turned(key, each):
        return each.swapaxes(1, 2).copy() if ".experts." in key else each

    edit_tensors(folder, lambda all: {key: turned(key, each) for key, each in all.items()})


@pytest.mark.parametrize(
    ("family", "change"),
    [("qwen2_5_vl", _as_qwen2_5_was_published), ("qwen3_vl_moe", _with_the_stacks_turned)],
)
def test_the_published_layout_loads(saved, tmp_path, family, change):
    copy = shutil.copytree(saved(family), tmp_path / "copy")
    change(copy)
    with open_model(copy, ctx_len=256) as llm:
        got = llm.logits(MESSAGES)
    # Tighter than usual: the other form of GELU in a merger would be only 3e-4 off.
    assert logit_error(got, reference_chat_logits(saved(family), MESSAGES)) < 3e-5


def test_a_deepstack_part_with_no_layer_to_go_to_is_left_out(tmp_path):
    kit = every_kit()["qwen3_vl"]
    kit = replace(kit, text=kit.text | {"num_hidden_layers": 1})
    folder = seeing_checkpoint(tmp_path, "qwen3_vl", kit)
    with open_model(folder, ctx_len=256) as llm:
        assert_logits_match(llm.logits(MESSAGES), reference_chat_logits(folder, MESSAGES))


def test_a_window_may_hold_more_keys_than_one_range(saved, tmp_path):
    copy = shutil.copytree(saved("qwen2_5_vl"), tmp_path / "copy")
    edit_config(copy, vision_config=read_config(copy)["vision_config"] | {"window_size": 126})
    with open_model(copy, ctx_len=256, threads=2) as llm:
        got = llm.logits(MESSAGES)
    assert_logits_match(got, reference_chat_logits(copy, MESSAGES))
    assert_logits_differ(got, reference_chat_logits(saved("qwen2_5_vl"), MESSAGES))


def test_windows_give_a_picture_the_same_bits_beside_others(saved):
    package, options = pipeline.prepare(saved("qwen2_5_vl"), Options.parse(threads=2))
    family, settings = family_of(package.info.pictures)
    chunks = []
    for size in (150, 70), (60, 101), (90, 90):
        (rows,) = family.arrange(picture(*size), settings, 2**20)
        inputs = rows.tile.inputs(rows.tile.pixels)
        chunks.append(Chunk([0] * rows.tile.patches, 0, [], wanted=rows.count, inputs=inputs))
    roomy = Options.parse(**options.chosen() | {"max_batch": 3, "prefill_chunk": 1024})
    with closing(CpuRunner(package, package.info.graph(VISION), roomy)) as tower:
        alone = [tower.step([chunk]).outputs["hidden"].copy() for chunk in chunks]
        np.testing.assert_array_equal(tower.step(chunks).outputs["hidden"], np.concatenate(alone))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "qwen3_vl"])
def test_text_has_the_same_bits_as_with_no_tower(saved, tmp_path, family):
    blind = shutil.copytree(saved(family), tmp_path / "blind")
    (blind / "preprocessor_config.json").unlink()
    with LLM(saved(family), threads=1) as seeing, LLM(blind, threads=1) as plain:
        assert seeing.info.pictures and not plain.info.pictures
        np.testing.assert_array_equal(seeing.logits(IDS), plain.logits(IDS))


@pytest.mark.parametrize(("family", "layers"), [("qwen3_vl", 3), ("qwen3_5", 1)])
def test_positions_after_a_picture_survive_the_cache_preemption_and_drafts(saved, family, layers):
    chats = [MESSAGES, *(asking(picture(60, 101, seed), "And this?") for seed in range(2))]
    # A reply of two tokens repeats itself, so lookup has drafts, and some are wrong.
    sampling = Sampling(max_tokens=420, ignore_eos=True, logprobs=0, logit_bias={5: 50, 9: 50})
    with open_model(saved(family), ctx_len=512, prefix_cache=False) as llm:
        want = [llm.chat(chat, sampling).logprobs for chat in chats]
    page = layers * 2 * 2 * 32 * 32 * 4  # keys and values, heads, their size, positions, bytes
    tight = {"max_batch": 4, "kv_memory": 20 * page, "speculate": "lookup", "prefill_chunk": 29}
    with open_model(saved(family), ctx_len=512, **tight) as llm:
        assert [each.logprobs for each in llm.generate(chats, sampling)] == want
        assert llm.stats().preemptions and llm.stats().accepted_tokens
        llm.chat(MESSAGES, Sampling(max_tokens=1))
        again = llm.chat(MESSAGES, sampling)
        assert again.cached_tokens >= 64 and again.logprobs == want[0]
