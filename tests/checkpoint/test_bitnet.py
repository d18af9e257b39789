"""BitNet's ternary checkpoints, in each form that transformers loads."""

import numpy as np
import pytest

from qiln.checkpoint.quantised import unpack
from qiln.checkpoint.weights import SINGLE_FILE, read_shards
from qiln.errors import UnsupportedError
from tests.models.editing import edit_config, edit_tensors, read_config
from tests.models.stepping import IDS, assert_matches_everywhere, open_model
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import mean_kl, reference_logits

FORMS = {
    "bitlinear": {},
    "autobitlinear": {"linear_class": "autobitlinear"},
    "online": {"linear_class": "autobitlinear", "quantization_mode": "online"},
}


def ternary_checkpoint(folder, form):
    import torch
    from transformers.integrations.bitnet import pack_weights

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            size = np.abs(tensors[name]).mean(keepdims=True)[0]
            levels = torch.from_numpy(np.rint(tensors[name] / size).clip(-1, 1))
            tensors[name] = pack_weights(levels.to(torch.int8)).numpy()
            tensors[f"{name}_scale"] = 1 / size if form == "bitlinear" else size
        return tensors

    tiny_checkpoint(folder, "bitnet", tokenizer=False, tie_word_embeddings=True)
    if form != "online":
        edit_tensors(folder, pack)
    return edit_config(folder, quantization_config={"quant_method": "bitnet", **FORMS[form]})


@pytest.fixture(scope="module", params=FORMS)
def folder(request, tmp_path_factory):
    return ternary_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(autouse=True)
def _uncompiled():
    import torch

    with torch.compiler.set_stance("force_eager"):
        yield


def test_exact_weights_match_transformers_with_its_activations_unrounded(folder, monkeypatch):
    import torch
    from transformers.integrations import bitnet

    monkeypatch.setattr(bitnet.BitLinear, "activation_quant", lambda _, x: (x, torch.ones(1)))
    monkeypatch.setattr(bitnet.ActQuant, "apply", lambda x: x)
    assert_matches_everywhere(folder, reference_logits(folder, IDS[:26]))


def test_the_default_format_is_close_to_transformers_as_it_is(folder):
    with open_model(folder, weights=None, kv=None) as llm:
        assert llm.info.packed_bits == 2
        assert mean_kl(reference_logits(folder, IDS), llm.logits(IDS)) <= 0.02


def test_every_matrix_of_a_layer_is_read_as_codes_of_two_bits(folder):
    weights, _ = unpack(read_config(folder), read_shards(folder, [SINGLE_FILE]), "it")
    assert [weight.packing.bits for weight in weights.values()] == [2] * 14


def test_norms_inside_the_projections_are_refused_by_name(tmp_path):
    folder = ternary_checkpoint(tmp_path, "bitlinear")
    edit_config(folder, quantization_config={"quant_method": "bitnet", "use_rms_norm": True})
    with pytest.raises(UnsupportedError, match="use_rms_norm"):
        open_model(folder)
