"""Multimodal checkpoints, as transformers saves them, run as text models."""

import warnings

import pytest

from qiln.models import WRAPPERS
from tests.models.editing import edit_config, edit_tensors, read_config
from tests.models.stepping import IDS, assert_matches_everywhere, open_model
from tests.support.checkpoints import tiny_multimodal
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    model_logits,
    reference_logits,
    reference_model,
)


@pytest.fixture(scope="module", params=WRAPPERS)
def folder(request, tmp_path_factory):
    return tiny_multimodal(tmp_path_factory.mktemp(request.param), request.param, tokenizer=False)


def test_the_text_model_matches_and_the_towers_get_one_notice(folder, capsys):
    assert_matches_everywhere(folder, reference_logits(folder, IDS[:26]), targets=["cpu"])
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Passing over" in line]
    assert WRAPPERS[read_config(folder)["model_type"]].towers[0] in line


def test_an_adapter_trained_on_the_whole_model_fits_its_text_half(folder, tmp_path):
    import copy

    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    targets = r".*\.(q_proj|down_proj|in_proj_qkv|qkv)"  # the towers have some of these too
    if read_config(folder)["model_type"] == "gemma4":  # PEFT cannot wrap its towers' projections
        targets = f".*language_model{targets}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        tuned = get_peft_model(copy.deepcopy(reference_model(folder)), settings).eval()
        tuned.save_pretrained(tmp_path)
    want = model_logits(tuned, IDS[:26])
    assert_logits_differ(want, reference_logits(folder, IDS[:26]))
    with open_model(folder) as llm:
        llm.load_adapter("tuned", tmp_path)
        assert_logits_match(llm.logits(IDS[:26], adapter="tuned"), want)


def test_a_draft_head_is_passed_over_and_any_other_stranger_is_refused(tmp_path, capsys):
    from qiln.errors import CheckpointError

    folder = tiny_multimodal(tmp_path, "qwen3_5", tokenizer=False)
    want = reference_logits(folder, IDS[:26])

    def add(name):
        edit_tensors(folder, lambda tensors: tensors | {name: tensors["lm_head.weight"].copy()})

    add("mtp.fc.weight")
    assert_matches_everywhere(folder, want, targets=["cpu"])
    assert "Qiln does not use: mtp, visual." in capsys.readouterr().err
    add("model.language_model.layers.0.visual.weight")
    with pytest.raises(
        CheckpointError, match=r"no place for: model\.language_model\.layers\.0\.vis"
    ):
        open_model(folder)


def test_mistral3_takes_whichever_text_family_its_config_names(tmp_path):
    folder = tiny_multimodal(tmp_path, "mistral3", "ministral3", tokenizer=False)
    edit_config(folder, "tie_word_embeddings")
    assert_matches_everywhere(folder, reference_logits(folder, IDS[:26]), targets=["cpu"])


@pytest.mark.slow
def test_smolvlm_matches_transformers_on_its_real_weights():
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    with open_model(model, threads=2) as llm:
        ids = llm.tokenizer.encode(
            "User: What is the capital of France?<end_of_utterance>\nAssistant:"
        )
        assert_logits_match(llm.logits(ids), reference_logits(model, ids))
