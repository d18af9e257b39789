"""Logits against unmerged PEFT: loaded live, and exported into the graph."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from qiln import LLM, Sampling, export
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    reference_greedy,
    reference_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")

IDS = [297, 5, 81, 200, 17, 17, 143, 9, 260, 33, 71]
QV = ["q_proj", "v_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "gpt2": ("gpt2", {}),
    "neox": ("gpt_neox", {}),  # q, k and v are interleaved by head
    "gemma": ("gemma", {}),  # the embedding is scaled
    "phi": ("phi", {}),  # the head has a bias, which PEFT saves with it
    "mixtral": ("mixtral", {}),
}
ADAPTERS = {
    "llama": {
        "all-linear": {},
        "rslora": {"use_rslora": True, "target_modules": QV},
        "rank-pattern": {"rank_pattern": {"q_proj": 7, r"layers\.1\.mlp\.up_proj": 1}},
        "alpha-pattern": {"alpha_pattern": {"^model.layers.0.mlp.down_proj": 30, "v_proj": 3}},
        "one-layer": {"layers_to_transform": [1], "target_modules": QV},
        "layer-zero": {"layers_to_transform": 0, "layers_pattern": "layers", "target_modules": QV},
        "regex": {"target_modules": r".*\.0\..*(k|gate)_proj"},
        "excluded": {"target_modules": QV, "exclude_modules": ["0.self_attn.q_proj"]},
        "bfloat16": {"dtype": "bfloat16"},
        "float16": {"dtype": "float16", "r": 5},
        "head-and-embedding": {"target_modules": ["embed_tokens", "lm_head"]},
        "parameter": {"target_modules": [], "target_parameters": ["v_proj.weight"]},
        "biases-that-it-lacks": {"bias": "all", "lora_dropout": 0.5, "target_modules": QV},
    },
    "tied": {
        "head": {"target_modules": ["lm_head"]},
        "embedding": {"target_modules": ["embed_tokens"]},
        "both-tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    },
    "gpt2": {
        "transposed-fused": {"target_modules": ["c_attn"], "fan_in_fan_out": True},
        "square": {"target_modules": ["attn.c_proj"], "dtype": "bfloat16"},
        "default-targets": {"target_modules": None},
        "embedding": {"target_modules": ["wte", "c_fc"]},
    },
    "neox": {"interleaved": {"target_modules": ["query_key_value"]}},
    "gemma": {"scaled-embedding": {"target_modules": ["embed_tokens"]}},
    "phi": {"head-with-bias": {"target_modules": ["lm_head"]}},
    "mixtral": {
        "stacks": {"target_modules": ["q_proj"], "target_parameters": STACKS},
        "one-stack": {"target_modules": [], "target_parameters": STACKS[:1], "r": 3},
        "all-linear": {},
    },
}
EVERY_ADAPTER = [(model, name) for model, table in ADAPTERS.items() for name in table]
EXACT = {"weights": "exact", "kv": "float32", "ctx_len": 32, "prefill_chunk": 8, "threads": 1}


class Bench:
    """One model with all of its adapters, and the engines that run them."""

    def __init__(self, model, folder):
        family, config = MODELS[model]
        self.base = tiny_checkpoint(folder / "base", family, **config)
        self.adapters = {
            name: tiny_adapter(self.base, folder / name, seed=seed, **settings)
            for seed, (name, settings) in enumerate(ADAPTERS[model].items())
        }
        self.wanted = {None: reference_logits(self.base, IDS)}
        for name, path in self.adapters.items():
            self.wanted[name] = reference_logits(self.base, IDS, path)
        onnx = export(self.base, adapters=self.adapters, continuous_batching=True)
        self.engines = {
            "live": LLM(self.base, **EXACT),
            "exported-cpu": LLM(onnx, **EXACT),
            "exported-onnxruntime": LLM(onnx, target="onnxruntime", max_batch=4, **EXACT),
        }
        for name, path in self.adapters.items():
            self.engines["live"].load_adapter(name, path)

    def close(self):
        for engine in self.engines.values():
            engine.close()


@pytest.mark.parametrize("way", ["live", "exported-cpu", "exported-onnxruntime"])
@pytest.mark.parametrize(("model", "name"), EVERY_ADAPTER)
def test_logits_match_unmerged_peft(bench_for, model, name, way):
    bench = bench_for(model)
    assert_logits_differ(bench.wanted[name], bench.wanted[None])
    assert_logits_match(bench.engines[way].logits(IDS, adapter=name), bench.wanted[name])


@pytest.mark.parametrize("way", ["live", "exported-cpu"])
def test_base_rows_are_those_of_an_engine_with_no_adapters(bench_for, way):
    bench = bench_for("llama")
    with LLM(bench.base, **EXACT) as plain:
        np.testing.assert_array_equal(bench.engines[way].logits(IDS), plain.logits(IDS))


@pytest.mark.parametrize("way", ["exported-cpu", "exported-onnxruntime"])
def test_exported_adapters_of_unequal_rank_share_a_batch(bench_for, way):
    bench = bench_for("llama")
    names = ["rank-pattern", None, "float16", "head-and-embedding", "regex"]
    sampling = Sampling(max_tokens=5, ignore_eos=True)
    results = bench.engines[way].generate([IDS] * len(names), sampling, adapters=names)
    wanted = [reference_greedy(bench.base, IDS, 5, bench.adapters.get(name)) for name in names]
    assert [result.token_ids for result in results] == wanted


@pytest.mark.parametrize(
    ("name", "setting"),
    [("rslora", {"use_rslora": False}), ("alpha-pattern", {"alpha_pattern": {}})],
)
def test_the_scale_settings_under_test_matter_to_peft(bench_for, tmp_path, name, setting):
    bench = bench_for("llama")
    changed = shutil.copytree(bench.adapters[name], tmp_path / name)
    config = json.loads((changed / "adapter_config.json").read_text())
    (changed / "adapter_config.json").write_text(json.dumps(config | setting))
    assert_logits_differ(reference_logits(bench.base, IDS, changed), bench.wanted[name])


def test_experts_saved_one_by_one_by_older_releases(bench_for, tmp_path):
    bench, rng, tensors = bench_for("mixtral"), np.random.default_rng(0), {}
    for layer in range(2):
        for expert in range(4):
            stem = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}"
            for part, inputs, outputs in [("w1", 64, 96), ("w3", 64, 96), ("w2", 96, 64)]:
                tensors[f"{stem}.{part}.lora_A.weight"] = rng.normal(0, 0.1, (2, inputs))
                tensors[f"{stem}.{part}.lora_B.weight"] = rng.normal(0, 0.3, (outputs, 2))
    save_file(
        {k: v.astype("f") for k, v in tensors.items()}, tmp_path / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["w1", "w2", "w3"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    wanted = reference_logits(bench.base, IDS, tmp_path)
    assert_logits_differ(wanted, bench.wanted[None])
    bench.engines["live"].load_adapter("old", tmp_path)
    assert_logits_match(bench.engines["live"].logits(IDS, adapter="old"), wanted)


def test_peft_really_saves_the_base_tables_beside_these_adapters(bench_for):
    saved = load_file(
        bench_for("llama").adapters["head-and-embedding"] / "adapter_model.safetensors"
    )
    assert "base_model.model.lm_head.base_layer.weight" in saved
