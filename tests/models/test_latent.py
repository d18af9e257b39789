"""Latent attention, beyond what every family must do."""

import numpy as np
import pytest

import qiln
from qiln import _native
from qiln.checkpoint.gguf.reading import read_gguf
from qiln.errors import AdapterError, UnsupportedError
from qiln.models import translate
from tests.models.stepping import IDS, assert_matches_everywhere, chunk_of, open_model
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import BOS, tiny_checkpoint, tiny_multimodal
from tests.support.gguf_files import converted, read_parts, write_gguf
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    mean_kl,
    reference_logits,
    reference_model,
)

LONG = np.random.default_rng(5).integers(0, BOS, 290).tolist()
FORMATS = "float32", "float16", "mxint8", "q8"
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tile of queries ends within a token."""
    sizes = {"num_attention_heads": 7, "num_key_value_heads": 7, "hidden_size": 56}
    place = tmp_path_factory.mktemp("latent")
    return tiny_checkpoint(place, "youtu", max_position_embeddings=512, **sizes)


@pytest.fixture(scope="module")
def want(folder):
    return reference_logits(folder, LONG)


def in_chunks(runner, ids, size):
    pieces = [(at, ids[at : at + size]) for at in range(0, len(ids), size)]
    steps = (runner.step([chunk_of(runner, 0, x, at, wanted=len(x))]) for at, x in pieces)
    return np.concatenate([step.logits.copy() for step in steps])


@pytest.mark.parametrize(
    ("kv", "limit"), [("float32", 1e-8), ("float16", 1e-5), ("mxint8", 1e-3), ("q8", 3e-4)]
)
def test_a_long_text_has_the_same_bits_however_it_is_shared_out(
    monkeypatch, folder, want, kv, limit
):
    runs = []
    for threads, size, isa in ((1, 290, ""), (2, 1, ""), (2, 37, ""), (1, 100, "portable")):
        monkeypatch.setenv("QILN_ISA", isa)
        with open_model(folder, kv=kv, threads=threads, ctx_len=320, prefill_chunk=290) as llm:
            runs.append(in_chunks(llm.runner, LONG, size))
    assert mean_kl(want, runs[0]) <= limit
    for run in runs[1:]:
        np.testing.assert_array_equal(run, runs[0])


@pytest.mark.parametrize(("kv", "size"), [("float32", 4), ("float16", 2), ("mxint8", 1), ("q8", 1)])
def test_the_cache_is_the_compressed_size(kv, size):
    assert 1 <= _native.kv_page_bytes(kv, 1, 512, 64) / (_native.PAGE * 576 * size) <= 1.05


@pytest.mark.parametrize("kv", FORMATS)
def test_the_cache_is_that_of_transformers_and_a_spoilt_row_is_contained(folder, kv):
    import torch

    with torch.no_grad():
        cache = reference_model(folder)(torch.tensor([IDS[:8]]), use_cache=True).past_key_values
    with open_model(folder, kv=kv) as llm:
        runner = llm.runner
        chunk = chunk_of(runner, 0, IDS[:8], 0)
        before = runner.step([chunk]).logits.copy()
        latent, rotated = runner.read_kv(0, chunk.pages, 8)
        np.testing.assert_allclose(latent, cache.layers[0].keys[0], atol=0.04)
        # transformers puts the first column of every pair before the second ones.
        halves = np.concatenate([rotated[..., ::2], rotated[..., 1::2]], -1)
        np.testing.assert_allclose(halves, cache.layers[0].values[0], atol=0.04)
        latent[0, 3, 5] = np.inf
        runner.write_kv(0, chunk.pages, latent, rotated)
        assert np.isnan(runner.step([chunk_of(runner, 0, IDS[8:9], 8)]).logits).all()
        np.testing.assert_array_equal(runner.step([chunk]).logits, before)


@pytest.mark.parametrize(
    ("family", "plain", "changes"),
    [
        ("deepseek_v2", GROUPS, {"topk_method": "group_limited_greedy"}),
        ("deepseek_v2", {"attention_bias": True, "mlp_bias": True}, {"routed_scaling_factor": 3.0}),
        ("deepseek_v3", {"attention_bias": True, **GROUPS}, {"rope_interleave": False}),
    ],
)
def test_a_setting_has_the_effect_that_it_has_in_transformers(tmp_path, family, plain, changes):
    without = tiny_checkpoint(tmp_path / "without", family, tokenizer=False, **plain)
    folder = tiny_checkpoint(tmp_path / "with", family, tokenizer=False, **plain | changes)
    want = reference_logits(folder, IDS[:30])
    assert_logits_differ(want, reference_logits(without, IDS[:30]))
    assert_matches_everywhere(folder, want)


def test_mistral_4_has_groups_of_experts(tmp_path):
    folder = tiny_multimodal(tmp_path, "mistral3", "mistral4", tokenizer=False, **GROUPS)
    assert_matches_everywhere(folder, reference_logits(folder, IDS[:30]), targets=["cpu"])


@pytest.mark.parametrize(
    "setting", [{"norm_topk_prob": True}, {"moe_layer_freq": 2}, {"num_key_value_heads": 4}]
)
def test_a_variant_that_is_lacking_is_refused_by_name(setting):
    with pytest.raises(UnsupportedError, match=next(iter(setting))):
        translate({"model_type": "deepseek_v2", **setting})


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["kv_b_proj"], "lora_bias": True},
        {"target_modules": ["q_b_proj"], "use_dora": True, "modules_to_save": ["kv_b_proj"]},
    ],
)
def test_an_adapter_changes_both_halves_of_the_absorbed_matrix(folder, want, tmp_path, settings):
    adapter = tiny_adapter(folder, tmp_path, **settings)
    adapted = reference_logits(folder, LONG[:30], adapter)
    assert_logits_differ(adapted, want[:30])
    with open_model(folder) as llm:
        llm.load_adapter("tuned", adapter)
        assert_logits_match(llm.logits(LONG[:30], adapter="tuned"), adapted)


def test_dora_on_the_absorbed_matrix_is_refused(folder, tmp_path):
    adapter = tiny_adapter(folder, tmp_path, target_modules=["kv_b_proj"], use_dora=True)
    with open_model(folder) as llm, pytest.raises(AdapterError, match=r"DoRA for .*kv_b_proj"):
        llm.load_adapter("tuned", adapter)


def test_whole_texts_are_embedded_side_by_side(folder):
    import torch

    texts = [LONG[:150], LONG[150:190]]
    with torch.no_grad():
        model = reference_model(folder).model
        want = np.array([model(torch.tensor([x])).last_hidden_state[0].mean(0) for x in texts])
    with qiln.LLM(folder, weights="exact", config_overrides={"pooling": "mean"}) as llm:
        got = llm.embed(texts)
    got, want = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (np.asarray(got), want))
    np.testing.assert_allclose(got, want, atol=2e-5)


def test_an_older_gguf_file_has_the_matrix_whole(tmp_path):
    newer = converted("deepseek_v3", tmp_path)
    metadata, tensors = read_parts(newer)
    for size in ("key", "value"):
        key = f"deepseek2.attention.{size}_length"
        metadata[key] = metadata.pop(f"{key}_mla")
    metadata["deepseek2.attention.head_count_kv"] = metadata["deepseek2.attention.head_count"]
    for layer in ("blk.0", "blk.1"):
        keys, values = (tensors.pop(f"{layer}.attn_{half}_b.weight") for half in "kv")
        whole = np.concatenate([keys.swapaxes(1, 2), values], 1)
        tensors[f"{layer}.attn_kv_b.weight"] = whole.reshape(-1, whole.shape[2])
    older = write_gguf(tmp_path / "older.gguf", metadata, tensors)
    assert read_gguf([older]).config == read_gguf([newer]).config
    with open_model(older) as one, open_model(newer) as other:
        np.testing.assert_array_equal(one.logits(IDS[:20]), other.logits(IDS[:20]))
