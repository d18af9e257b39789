"""Checkpoints as trainers leave them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qiln
from qiln.errors import CheckpointError
from qiln.pipeline import recipe_for
from tests.support.checkpoints import tiny_model
from tests.support.files import edit_json


def weights_of(model):
    recipe = recipe_for(model)
    assert recipe.model.graph().ops
    return {name: tensor.as_float32() for name, tensor in recipe.checkpoint.tensors.items()}


def resaved(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda ts: {f"_orig_mod.{k}": t for k, t in ts.items()}, "'_orig_mod.'"),
        (lambda ts: {f"module._orig_mod.{k}": t for k, t in ts.items()}, "'module._orig_mod.'"),
        (
            lambda ts: {
                k.replace(".mlp", "._checkpoint_wrapped_module.mlp"): t for k, t in ts.items()
            },
            "'_checkpoint_wrapped_module.'",
        ),
        (lambda ts: {**ts, "v_head.summary.weight": torch.ones(1, 64)}, "v_head.summary.weight"),
        (lambda ts: {**ts, "model.norm._extra_state": torch.ones(0).byte()}, "_extra_state"),
        (lambda ts: {k: t.double() for k, t in ts.items()}, ""),
    ],
)
def test_what_changes_no_maths_is_passed_over(tiny_llama, checkpoint, capsys, change, words):
    edit_json(checkpoint / "config.json", unsloth_version="2025.1", quantization_config=None)
    np.testing.assert_equal(weights_of(resaved(checkpoint, change)), weights_of(tiny_llama))
    assert words in capsys.readouterr().err


def test_a_compiled_model_in_memory_is_unwrapped(tiny_llama):
    np.testing.assert_equal(weights_of(torch.compile(tiny_model())), weights_of(tiny_llama))


def test_two_versions_of_a_tensor_are_refused(checkpoint):
    resaved(checkpoint, lambda ts: {**ts, "_orig_mod.lm_head.weight": 2 * ts["lm_head.weight"]})
    with pytest.raises(CheckpointError, match="both with a wrapper's prefix and without"):
        qiln.export(checkpoint)
