"""How pictures get into a prompt, on one family."""

import shutil

import pytest

from qiln import Sampling
from qiln.errors import RequestError
from tests.models.editing import edit_config, edit_tensors
from tests.models.stepping import open_model
from tests.support.checkpoints import VOCAB
from tests.support.oracle import assert_logits_match, reference_logits
from tests.vision.kits import asking, picture, reference_chat_logits, seeing_checkpoint

PLACEHOLDER = VOCAB
PHOTO = picture(90, 50)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("idefics3"), "idefics3")


@pytest.fixture(scope="module")
def llm(folder):
    with open_model(folder, ctx_len=512, prefill_chunk=64) as llm:
        yield llm


def test_a_placeholder_that_is_typed_stays_text(llm):
    with_picture = llm.check(asking("Is <image> a tag? ", PHOTO, "<image>"))
    assert with_picture.count(PLACEHOLDER) == llm.check(asking(PHOTO)).count(PLACEHOLDER) > 0
    assert llm.tokenizer.decode(with_picture).count("<image>") == 2
    assert PLACEHOLDER not in llm.check(asking("<image>"))


def test_a_reply_never_holds_a_placeholder(llm):
    assert llm.chat(asking(PHOTO), Sampling(max_tokens=2, logit_bias={7: 100})).token_ids == [7, 7]
    favoured = Sampling(max_tokens=4, logit_bias={PLACEHOLDER: 100})
    assert PLACEHOLDER not in llm.chat(asking(PHOTO), favoured).token_ids


def test_a_picture_in_a_tools_result_is_seen(llm, folder):
    call = {"id": "1", "function": {"name": "look", "arguments": {}}}
    messages = [
        *asking("Look."),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {**asking("Here: ", PHOTO)[0], "role": "tool", "tool_call_id": "1"},
    ]
    assert llm.check(messages).count(PLACEHOLDER) == 7 * 4


def test_a_template_that_knows_only_text_still_gets_the_picture(folder):
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}"
    )
    messages = asking("See ", PHOTO, " this")
    with open_model(folder, ctx_len=512, chat_template=template + "assistant:") as llm:
        assert_logits_match(llm.logits(messages), reference_chat_logits(folder, messages))


def test_the_budget_of_pixels_bounds_the_tiles(folder):
    for budget, tiles in ((6 * 32**2, 7), (5 * 32**2, 5), (1, 1)):
        with open_model(folder, ctx_len=512, max_image_pixels=budget) as llm:
            assert llm.check(asking(PHOTO)).count(PLACEHOLDER) == 4 * tiles


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "video", "video": "a.mp4"}, "reads no video"),
        ({"type": "image_url", "image_url": {"url": "/etc/hostname"}}, "give a data: URL"),
        ({"type": "image"}, "a path, bytes or an image"),
        ({"type": "image", "image": b"junk"}, "picture 2 of 2: the picture is not a file of"),
    ],
)
def test_a_part_that_cannot_be_read_is_refused(llm, part, message):
    messages = asking(PHOTO)
    messages[0]["content"].append(part)
    with pytest.raises(RequestError, match=message):
        llm.chat(messages)


def _without_tower(folder):
    edit_tensors(
        folder,
        lambda all: {k: v for k, v in all.items() if "vision" not in k and "connector" not in k},
    )


def _without_projector(folder):
    edit_tensors(folder, lambda all: {k: v for k, v in all.items() if "connector" not in k})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_without_projector, "no tensor .*connector"),
        (_without_tower, "no weights for a tower"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config"),
        (lambda folder: edit_config(folder, scale_factor=3), "scale_factor = 3"),
    ],
)
def test_a_checkpoint_whose_tower_cannot_run_answers_text(folder, tmp_path, change, reason):
    ids, copy = list(range(9)), shutil.copytree(folder, tmp_path / "copy")
    change(copy)
    with open_model(copy) as llm:
        assert_logits_match(llm.logits(ids), reference_logits(folder, ids))
        with pytest.raises(RequestError, match=f"takes no pictures, as .*{reason}"):
            llm.chat(asking(PHOTO))
