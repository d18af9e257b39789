"""Before 0.19.1, PEFT took the outputs of most stacks of experts for their inputs."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from qiln import LLM
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.files import edit_json
from tests.support.oracle import assert_logits_differ, assert_logits_match, reference_logits

RANK, IDS = 4, [1, 40, 41, 42, 90, 7]


def swap(adapter):
    """Rewrites each pair so that the product "o r e, e r i -> e i o" is the same change."""
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name_a in [name for name in tensors if "lora_A" in name]:
        name_b = name_a.replace("lora_A", "lora_B")
        a, b = tensors[name_a].unflatten(0, (-1, RANK)), tensors[name_b].unflatten(1, (RANK, -1))
        tensors[name_a] = torch.einsum("ore->ero", b).flatten(0, 1).contiguous()
        tensors[name_b] = torch.einsum("eri->ire", a).flatten(1).contiguous()
    save_file(tensors, adapter / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("family", "swapping", "plain"),
    [
        ("mixtral", ["0.18.1", "0.19.0", None], ["0.19.1"]),
        ("gpt_oss", ["0.19.0"], ["0.18.1", "0.19.1", None]),
    ],
)
def test_each_release_is_read_as_it_saved(tmp_path, family, swapping, plain):
    """down_proj is square here, so only the release tells; gate_up_proj is not."""
    base = tiny_checkpoint(tmp_path / "base", family, hidden_size=64, intermediate_size=64)
    stacks = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    new = tiny_adapter(base, tmp_path / "new", r=RANK, **stacks)
    old = shutil.copytree(new, tmp_path / "old")
    swap(old)
    want = reference_logits(base, IDS, new)
    with LLM(base, weights="exact", kv="float32", ctx_len=32) as llm:
        assert_logits_differ(llm.logits(IDS), want)
        for folder, releases in ((old, swapping), (new, plain)):
            for release in releases:
                edit_json(folder / "adapter_config.json", peft_version=release)
                llm.load_adapter("a", folder)
                assert_logits_match(llm.logits(IDS, adapter="a"), want)
