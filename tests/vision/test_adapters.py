"""Adapters that suit a multimodal checkpoint's text model, whatever they say of its tower."""

import copy

import numpy as np
import pytest

from qiln.adapters.reader import AdapterTensors
from qiln.errors import RequestError
from tests.models.stepping import open_model
from tests.support.oracle import assert_logits_differ, assert_logits_match, reference_model
from tests.vision.kits import asking, picture, reference_chat_logits, seeing_checkpoint

QUESTION = asking(picture(40, 30), "What is this?")
IDS = list(range(9))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("idefics3"), "idefics3")


def tuned(folder, *targets):
    """PEFT's model, with the tower's factors at zero, and all of its tensors."""
    import torch
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=16, init_lora_weights=False, target_modules=list(targets))
    model = get_peft_model(copy.deepcopy(reference_model(folder)), config)
    for name, weight in model.named_parameters():
        if "vision_model" in name and "lora_B" in name:
            weight.data.zero_()
    return model, AdapterTensors(config, get_peft_model_state_dict(model))


def test_one_without_tensors_for_the_towers_targets_leaves_the_tower_alone(folder, tmp_path):
    model, whole = tuned(folder, "q_proj", "v_proj")
    model.save_pretrained(tmp_path)
    text = {name: x for name, x in whole.tensors.items() if "vision_model" not in name}
    assert len(text) < len(whole.tensors)
    with open_model(folder, ctx_len=256, adapters={"a": AdapterTensors(whole.config, text)}) as llm:
        want = reference_chat_logits(folder, QUESTION, tmp_path)
        assert_logits_match(llm.logits(QUESTION, "a"), want)


def test_one_whose_part_for_the_tower_does_not_fit_answers_text(folder):
    import torch

    model, adapter = tuned(folder, "v_proj", "patch_embedding")  # which is a convolution
    with torch.no_grad():
        want = model(input_ids=torch.tensor([IDS])).logits[0].numpy()
    with open_model(folder, ctx_len=256, adapters={"a": adapter}) as llm:
        assert_logits_match(llm.logits(IDS, "a"), want)
        assert_logits_differ(llm.logits(IDS), want)
        with pytest.raises(RequestError, match=r"does not fit the tower.*patch_embedding"):
            llm.logits(QUESTION, "a")
        assert np.isfinite(llm.logits(QUESTION)).all()


def test_a_text_model_may_be_cut_shorter_than_its_tower(folder):
    with open_model(folder, ctx_len=256, config_overrides={"num_hidden_layers": 1}) as llm:
        llm.load_adapter("a", tuned(folder, "v_proj")[1], drop_missing_layers=True)
        assert_logits_differ(llm.logits(IDS, "a"), llm.logits(IDS))
        assert np.isfinite(llm.logits(QUESTION, "a")).all()
