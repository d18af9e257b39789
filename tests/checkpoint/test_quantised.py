"""Quantised safetensors, against their expanded weights run in transformers."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qiln
from qiln.checkpoint.quantised.unpacking import bit_fields
from qiln.errors import CheckpointError, UnsupportedError
from qiln.pipeline import recipe_for
from tests.support.checkpoints import tiny_checkpoint
from tests.support.files import edit_json
from tests.support.gguf_files import PROMPT
from tests.support.oracle import TOLERANCE, logit_error, reference_logits
from tests.support.quantised import awq, gptq, requantised, words

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}


@pytest.fixture
def expanded(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "expanded")


def assert_matches(folder, expanded):
    with qiln.LLM(folder, weights="exact", kv="float32", ctx_len=64) as llm:
        assert logit_error(llm.logits(PROMPT), reference_logits(expanded, PROMPT)) <= TOLERANCE
    tensors = recipe_for(folder).checkpoint.tensors.values()
    packed = [t for t in (t.transpose_of or t for t in tensors) if t.packing]
    assert packed
    for tensor in packed:
        rows = tensor.read().reshape(-1, tensor.shape[-1])[3:13]
        assert np.array_equal(tensor.packing.expand(slice(3, 13)), rows)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    "settings",
    [
        {"sym": True},
        {"desc_act": True},
        {"checkpoint_format": "gptq_v2"},
        {"bits": 8, "group_size": -1},
        {"bits": 3, "desc_act": True},
        {"bits": 2, "group_size": 64},  # which leaves a short last group
    ],
    ids=str,
)
def test_gptq(checkpoint, expanded, settings):
    requantised(checkpoint, expanded, {**GPTQ, **settings}, partial(gptq, **settings))
    assert_matches(checkpoint, expanded)


@pytest.mark.parametrize(("stated", "stored"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_a_symmetric_zero_is_the_middle_however_it_is_stored(checkpoint, expanded, stated, stored):
    settings = {**GPTQ, "sym": True, "checkpoint_format": stated}
    requantised(checkpoint, expanded, settings, partial(gptq, sym=True, checkpoint_format=stored))
    assert_matches(checkpoint, expanded)


@pytest.mark.parametrize(
    ("bits", "release", "subtracted"),
    [
        (2, "7.7.0", [0x55555555]),
        (3, "5.8.0", [0x24924924, 0x92492492, 0x49249249]),
        (3, "7.0.0", None),
        (4, "2.2.0-dev", [0x11111111]),
        (8, "7.7.0", [0x01010101]),
    ],
)
def test_gptqmodel_subtracts_from_whole_words(checkpoint, expanded, bits, release, subtracted):
    def quantise(weight):
        parts, values = gptq(weight, bits, checkpoint_format="gptq_v2")
        zeros = parts["qzeros"].numpy().view(np.uint32)
        by_field = words((bit_fields(zeros, bits).astype(int) - 1) % 2**bits, bits)
        if subtracted is None:
            return {**parts, "qzeros": by_field}, values
        zeros -= np.resize(np.array(subtracted, np.uint32), zeros.shape[1])
        differences.append(not torch.equal(parts["qzeros"], by_field))
        return parts, values

    differences, meta = [], {"quantizer": ["optimum:1.24.0", f"gptqmodel:{release}"]}
    requantised(checkpoint, expanded, {**GPTQ, "bits": bits, "sym": False, "meta": meta}, quantise)
    assert any(differences) == bool(subtracted)
    assert_matches(checkpoint, expanded)


def test_gptq_with_activation_order_needs_its_order(checkpoint, expanded):
    requantised(checkpoint, expanded, {**GPTQ, "desc_act": True}, partial(gptq, desc_act=True))
    edit_tensors(checkpoint, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.g_idx"))
    with pytest.raises(CheckpointError, match=r"up_proj\.g_idx .* is missing"):
        qiln.export(checkpoint)


@pytest.mark.parametrize("in_config", [None, GPTQ])
def test_gptq_settings_in_the_quantisers_own_file(checkpoint, expanded, in_config):
    requantised(checkpoint, expanded, in_config, partial(gptq, checkpoint_format="gptq_v2"))
    own = {"bits": 4, "group_size": 32, "sym": False, "checkpoint_format": "gptq_v2"}
    (checkpoint / "quantize_config.json").write_text(json.dumps(own))
    assert_matches(checkpoint, expanded)


def test_awq_settings_in_the_quantisers_own_file(checkpoint, expanded):
    requantised(checkpoint, expanded, None, awq)
    own = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (checkpoint / "quant_config.json").write_text(json.dumps(own))
    assert_matches(checkpoint, expanded)


@pytest.mark.parametrize(
    ("stated", "lacking"), [({"symmetric": False}, "zero_point"), ({"actorder": "group"}, "g_idx")]
)
def test_compressed_tensors_need_what_their_settings_state(checkpoint, expanded, stated, lacking):
    def quantise(weight):
        parts, values = gptq(weight, sym=True)
        stored = {"weight_packed": parts["qweight"].T, "weight_scale": parts["scales"].T}
        return {**stored, "weight_shape": torch.tensor(weight.shape)}, values

    groups = {"all": {"weights": {**GROUPS, **stated}}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    requantised(checkpoint, expanded, settings, quantise)
    with pytest.raises(CheckpointError, match=f"weight_{lacking} .* is missing"):
        qiln.export(checkpoint)


def test_gptq_with_the_zero_biases_of_old_files(checkpoint, expanded):
    def quantise(weight):
        parts, values = gptq(weight)
        return {**parts, "bias": torch.zeros(len(weight)).half()}, values

    requantised(checkpoint, expanded, GPTQ, quantise)
    assert_matches(checkpoint, expanded)


def test_gptq_keeps_a_bias_of_zeros_that_the_model_has(tmp_path):
    """As in a Qwen that was rewritten as a Llama, whose attention_bias covers o_proj too."""
    folder = tiny_checkpoint(tmp_path / "a", attention_bias=True)
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.o_proj.bias"].zero_())
    expanded = shutil.copytree(folder, tmp_path / "b")
    requantised(folder, expanded, GPTQ, gptq)
    assert_matches(folder, expanded)


def test_gptq_refuses_a_bias_that_the_model_lacks(checkpoint, expanded):
    def quantise(weight):
        parts, values = gptq(weight)
        return {**parts, "bias": torch.ones(len(weight)).half()}, values

    requantised(checkpoint, expanded, GPTQ, quantise)
    with pytest.raises(CheckpointError, match=r"no place for.*bias"):
        qiln.export(checkpoint)


def test_gptq_of_transposed_layers(tiny_gpt2, tmp_path):
    def quantise(weight):
        parts, values = gptq(weight.T)
        return parts, values.T

    folder, expanded = (shutil.copytree(tiny_gpt2, tmp_path / name) for name in "ab")
    requantised(folder, expanded, GPTQ, quantise)
    assert_matches(folder, expanded)


@pytest.mark.parametrize("family", ["phi3", "qwen3_moe"])
def test_awq(tmp_path, family):
    folder = tiny_checkpoint(tmp_path / "a", family)
    expanded = shutil.copytree(folder, tmp_path / "b")
    settings = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM"}
    requantised(folder, expanded, settings, partial(awq, group_size=16))
    assert_matches(folder, expanded)


@pytest.mark.parametrize(
    ("layout", "weights", "scale_shape"),
    [
        ("pack-quantized", GROUPS, None),
        ("pack-quantized", {**GROUPS, "symmetric": False}, None),
        ("pack-quantized", {"num_bits": 6, "strategy": "channel", "symmetric": False}, None),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}, None),
        ("float-quantized", {**FP8, "strategy": "tensor"}, (1,)),
        ("float-quantized", {**FP8, "strategy": "channel"}, None),
        ("mxfp4-pack-quantized", {**GROUPS, **FP4, "scale_dtype": "torch.uint8"}, None),
        ("nvfp4-pack-quantized", {**FP4, "strategy": "tensor_group", "group_size": 16}, None),
    ],
)
def test_compressed_tensors_by_its_own_library(checkpoint, expanded, layout, weights, scale_shape):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    group = {"targets": ["Linear"], "weights": weights}
    scheme, compressor = QuantizationScheme(**group), BaseCompressor.get_value_from_registry(layout)
    generator = torch.Generator().manual_seed(0)

    def quantise(weight):
        outputs, inputs = weight.shape
        shape = scale_shape or (outputs, inputs // weights.get("group_size", inputs))
        exponents = torch.randint(-1, 1, shape, generator=generator) - weights["num_bits"]
        state = {"weight": weight, "weight_scale": 2.0**exponents}
        if not scheme.weights.symmetric:
            state["weight_zero_point"] = torch.randint(-3, 4, shape, generator=generator).char()
        if layout.startswith("nvfp4"):
            state["weight_scale"] *= 16
            state["weight_global_scale"] = torch.tensor([8.0])
        parts = compressor.compress(state, scheme)
        values = compressor.decompress(parts, scheme)["weight"].float()
        return {**parts, "input_scale": torch.ones(1)}, values

    settings = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"0": group},
    }
    requantised(checkpoint, expanded, settings, quantise)
    assert_matches(checkpoint, expanded)


@pytest.mark.parametrize("block", [(16, 32), None])
def test_fp8_by_the_dequantiser_of_transformers(checkpoint, expanded, block):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def quantise(weight):
        grid = [size // step for size, step in zip(weight.shape, block or (), strict=False)]
        scales = 0.01 + torch.rand(grid, generator=torch.Generator().manual_seed(0)) / 100
        codes = (weight * 60).to(torch.float8_e4m3fn)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales)
        return {"weight": codes, "weight_scale_inv": scales, "activation_scale": scales}, values

    requantised(checkpoint, expanded, {"quant_method": "fp8", "weight_block_size": block}, quantise)
    assert_matches(checkpoint, expanded)


def test_the_mxfp4_experts_of_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = tiny_checkpoint(tmp_path / "a", "gpt_oss")
    expanded, values = shutil.copytree(folder, tmp_path / "b"), {}
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)

    def quantise(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = draw(0, 256, (count, outputs, inputs // 32, 16))
            scales = tensors[f"{name}_scales"] = draw(121, 124, blocks.shape[:3])
            values[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()

    edit_tensors(folder, quantise)
    edit_tensors(expanded, lambda tensors: tensors.update(values))
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_matches(folder, expanded)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ({**GPTQ, "checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format = 'marlin-24'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_other_maths_is_refused_by_name(checkpoint, settings, words):
    edit_json(checkpoint / "config.json", quantization_config=settings)
    with pytest.raises(UnsupportedError, match=words):
        qiln.export(checkpoint)


@pytest.mark.parametrize(
    ("ending", "change"),
    [
        ("qzeros", None),
        ("qzeros", lambda t: t[:1]),
        ("qweight", torch.Tensor.float),
        ("g_idx", lambda t: t + 1),
    ],
)
def test_parts_that_do_not_fit_are_named(checkpoint, expanded, ending, change):
    def spoil(tensors):
        tensor = tensors.pop(name)
        tensors.update({name: change(tensor)} if change else {})

    name = f"model.layers.1.mlp.up_proj.{ending}"
    requantised(checkpoint, expanded, GPTQ, gptq)
    edit_tensors(checkpoint, spoil)
    with pytest.raises(CheckpointError, match=f"{name} in .* does not fit a gptq checkpoint"):
        qiln.export(checkpoint)
