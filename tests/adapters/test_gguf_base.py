"""Adapters over a GGUF file."""

import numpy as np
import pytest

from qiln import LLM, AdapterTensors
from qiln.adapters.reader import fetch_adapter
from qiln.pipeline import recipe_for
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_model
from tests.support.gguf_files import converted
from tests.support.oracle import assert_logits_differ, assert_logits_match, reference_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = [247, 5, 81, 200, 17, 17, 143, 9, 33, 3]
EXACT = {"weights": "exact", "kv": "float32", "ctx_len": 32, "threads": 1}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A GGUF file, and the same weights as transformers saves them."""
    import torch

    folder = tmp_path_factory.mktemp("twins")
    gguf = converted("llama", folder)
    checkpoint = recipe_for(gguf).checkpoint
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    config = {name: checkpoint.config[name] for name in sizes}
    model = tiny_model("llama", attention_bias=True, mlp_bias=True, **config)
    tensors = {k: torch.tensor(np.array(t.as_float32())) for k, t in checkpoint.tensors.items()}
    model.load_state_dict(tensors)
    model.save_pretrained(folder / "base")
    return gguf, folder / "base"


@pytest.mark.parametrize("more", [{}, {"use_dora": True, "modules_to_save": ["norm"]}])
def test_a_peft_adapter_over_a_gguf_base(twins, tmp_path, more):
    """llama.cpp's converter permutes the rows of q and k, and an adapter knows nothing of that."""
    gguf, base = twins
    folder = tiny_adapter(base, tmp_path, **more)
    wanted = reference_logits(base, IDS, folder)
    with LLM(gguf, adapters={"a": folder}, **EXACT) as llm:
        assert_logits_differ(llm.logits(IDS), wanted)
        assert_logits_match(llm.logits(IDS, "a"), wanted)


@pytest.mark.parametrize("root", ["model.language_model", "language_model.model"])
def test_an_adapter_of_the_multimodal_model_that_the_file_was_made_from(twins, tmp_path, root):
    gguf, base = twins
    saved = fetch_adapter(tiny_adapter(base, tmp_path, target_modules=["q_proj", "down_proj"]))
    tensors = {k.replace("model.layers", f"{root}.layers"): v for k, v in saved.tensors.items()}
    tensors["base_model.model.model.vision_tower.fc1.lora_A.weight"] = np.ones((4, 16), np.float32)
    with LLM(gguf, adapters={"a": AdapterTensors(saved.config, tensors)}, **EXACT) as llm:
        assert_logits_match(llm.logits(IDS, "a"), reference_logits(base, IDS, tmp_path))
