"""Checkpoints from MLX, modelopt and auto-round."""

import io
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from qiln import LLM
from qiln.checkpoint.quantised.settings import read_scheme
from qiln.errors import UnsupportedError
from tests.fixtures.make_mlx_fixtures import FILES, MLX_ARCHIVE, MODELS
from tests.support.files import edit_json
from tests.support.gguf_files import PROMPT, SCORED, archived
from tests.support.oracle import assert_logits_match, logit_error, reference_logits
from tests.support.quantised import awq, gptq, requantised

EXACT = {"weights": "exact", "kv": "float32", "ctx_len": 64}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize("name", MODELS)
def test_an_mlx_checkpoint_has_the_logits_that_mlx_gives(tmp_path, name):
    for kind, file in FILES.items():
        (tmp_path / file).write_bytes(archived(MLX_ARCHIVE)[f"{name}.{kind}"])
    want = np.load(io.BytesIO(archived(MLX_ARCHIVE)[f"{name}.npy"]))
    with LLM(tmp_path, **EXACT) as llm:
        assert_logits_match(llm.logits(PROMPT)[SCORED], want)
    if name.startswith("llama"):
        with LLM(tmp_path) as llm:
            assert logit_error(llm.logits(PROMPT)[SCORED], want) < 0.1


def nvfp4(weight):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 16, weight.shape, generator=generator, dtype=torch.uint8)
    scales = (10 + 20 * torch.rand(len(weight), weight.shape[1] // 16, generator=generator)).to(
        torch.float8_e4m3fn
    )
    whole = weight.std() / 60
    parts = {"weight": codes[:, 0::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    values = E2M1[codes.long()] * scales.float().repeat_interleave(16, 1) * whole
    return {**parts, "weight_scale_2": whole, "input_scale": torch.tensor(0.1)}, values


def fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def without_order(weight, **settings):
    """Wider matrices get other settings, as with auto-round's extra_config."""
    own = {"bits": 8, "group_size": 16, "sym": False} if len(weight) > 64 else {}
    parts, values = gptq(weight, **settings | own)
    return {key: part for key, part in parts.items() if key != "g_idx"}, values


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}


@pytest.mark.parametrize(
    ("settings", "quantise"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
        ({"quantization": {"quant_algo": "FP8"}}, fp8),
        (
            {**AUTO_ROUND, "packing_format": "auto_round:auto_gptq"},
            partial(without_order, sym=True),
        ),
        (
            {**AUTO_ROUND, "packing_format": "auto_round"},
            partial(without_order, checkpoint_format="gptq_v2"),
        ),
        ({**AUTO_ROUND, "packing_format": "auto_round:auto_awq"}, awq),
    ],
)
def test_a_checkpoint_has_the_logits_of_its_expanded_weights(
    tiny_llama, tmp_path, settings, quantise
):
    model, floats = (shutil.copytree(tiny_llama, tmp_path / name) for name in ("model", "floats"))
    requantised(model, floats, settings, quantise)
    if "quantization" in settings:  # modelopt's older way
        edit_json(model / "config.json", quantization_config=None)
        (model / "hf_quant_config.json").write_text(json.dumps(settings))
    with LLM(model, **EXACT) as llm:
        assert_logits_match(llm.logits(PROMPT), reference_logits(floats, PROMPT))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}},
            "NVFP4_AWQ",
        ),
        ({"quantization_config": {**AUTO_ROUND, "data_type": "mx_fp"}}, "data_type"),
        ({"quantization": {"group_size": 64, "mode": "other"}}, "mode = 'other'"),
    ],
)
def test_other_maths_is_refused_by_name(config, named):
    with pytest.raises(UnsupportedError, match=named):
        read_scheme(config)
