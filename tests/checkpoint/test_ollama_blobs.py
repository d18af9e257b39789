"""Files from Ollama's own converter, against transformers' logits for the same models."""

import io

import numpy as np
import pytest
from gguf import TokenType

import qiln
from qiln.checkpoint.gguf.reading import read_gguf
from qiln.errors import UnsupportedError
from qiln.tokenizer.gguf import gguf_tokenizer
from tests.fixtures.make_draft_fixtures import coarse_head
from tests.fixtures.make_mmproj_fixtures import LAST, messages_for
from tests.fixtures.make_ollama_fixtures import EMBEDDERS, MODELS, SEEING
from tests.support.checkpoints import tiny_checkpoint
from tests.support.draft_heads import add_mtp
from tests.support.encoders import TEXTS, assert_close
from tests.support.gguf_files import (
    OLLAMA_ARCHIVE,
    POOLED_ARCHIVE,
    PROMPT,
    SCORED,
    archived,
    converted,
    read_parts,
    write_gguf,
)
from tests.support.oracle import TOLERANCE, logit_error
from tests.support.sentencepiece import AS_IS, train_sentencepiece
from tests.vision.kits import every_kit, save_seeing_tokenizer

EXACT = {"weights": "exact", "kv": "float32"}


def recorded(name, archive=OLLAMA_ARCHIVE):
    return np.load(io.BytesIO(archived(archive)[f"{name}.npy"]))


def changed(name, folder, changes, renames=()):
    """None removes a setting."""
    metadata, tensors = read_parts(converted(name, folder, OLLAMA_ARCHIVE))
    metadata = {k: v for k, v in (metadata | changes).items() if v is not None}
    metadata.pop("qwen35.vision.deepstack_visual_indexes", None)  # the writer takes no empty list
    for old, new in renames:
        assert any(old in key for key in tensors)
        tensors = {key.replace(old, new): values for key, values in tensors.items()}
    return write_gguf(folder / "changed.gguf", metadata, tensors)


def error_of(path, name, tokenizer):
    with qiln.LLM(path, tokenizer=tokenizer, ctx_len=64, **EXACT) as llm:
        return logit_error(llm.logits(PROMPT)[SCORED], recorded(name))


@pytest.mark.parametrize("name", MODELS)
def test_a_blob_has_the_logits_of_its_original(tmp_path, tiny_llama, name):
    path = converted(name, tmp_path, OLLAMA_ARCHIVE)
    assert error_of(path, name, tiny_llama) <= TOLERANCE


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_blob_has_the_embeddings_of_its_original(tmp_path, name):
    with qiln.LLM(converted(name, tmp_path, OLLAMA_ARCHIVE), **EXACT) as llm:
        assert_close(llm.embed(TEXTS), recorded(name))


def test_embedding_gemma_as_the_library_has_it(tmp_path):
    """No release's converter writes this layout, so llama.cpp's file is put into it."""
    metadata, tensors = read_parts(converted("gemma-embedding", tmp_path, POOLED_ARCHIVE))
    metadata = {
        key.replace("gemma-embedding", "gemma3"): value
        for key, value in metadata.items()
        if "dense_" not in key
    }
    metadata |= {"general.architecture": "gemma3", "gemma3.attention.causal": False}
    for old, new in (("dense_2", "dense.0"), ("dense_3", "dense.1"), ("output_norm", "norm")):
        tensors[f"{new}.weight"] = tensors.pop(f"{old}.weight")
    with qiln.LLM(write_gguf(tmp_path / "blob", metadata, tensors), **EXACT) as llm:
        assert_close(llm.embed(TEXTS), recorded("gemma-embedding", POOLED_ARCHIVE))


@pytest.mark.parametrize("name", SEEING)
def test_a_blob_sees_through_the_tower_inside_it(tmp_path, name):
    kit = every_kit()[name.removesuffix("-large")]
    path = converted(name, tmp_path, OLLAMA_ARCHIVE)
    tokenizer = save_seeing_tokenizer(tmp_path, kit)
    with qiln.LLM(path, tokenizer=tokenizer, ctx_len=2048, **EXACT) as llm:
        assert logit_error(llm.logits(PROMPT)[SCORED], recorded(name)) <= TOLERANCE
        seen = llm.logits(messages_for(name))[-LAST:]
        assert logit_error(seen, recorded(f"{name}-seen")) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes", "renames"),
    [
        (
            "gemma3-1b",
            {
                "gemma3.final_logit_softcapping": 30.0,
                "gemma3.rope.freq_base": None,
                "gemma3.rope.global.freq_base": 1e6,
            },
            [],
        ),
        ("gemma4-large", {}, [("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")]),
        ("lfm2", {"lfm2.feed_forward_length": 96}, [("token_embd_norm", "output_norm")]),
        ("gemma3", {"gemma3.vision.patch_size": None}, []),  # a damaged tower stops no text
    ],
)
def test_the_first_blobs_of_a_family(tmp_path, tiny_llama, name, changes, renames):
    assert error_of(changed(name, tmp_path, changes, renames), name, tiny_llama) <= TOLERANCE


def test_the_factor_that_gemma_3_leaves_out_matters(tmp_path, tiny_llama):
    path = changed("gemma3-text", tmp_path, {"gemma3.rope.scaling.factor": 1.0})
    assert error_of(path, "gemma3-text", tiny_llama) > 10 * TOLERANCE


def test_value_heads_in_another_order_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="v_head_reordered"):
        read_gguf([changed("qwen3_5", tmp_path, {"qwen35.ssm.v_head_reordered": False})])


@pytest.mark.parametrize(("name", "raised"), [("qwen3_5", False), ("qwen3_5_moe", True)])
def test_a_draft_head_has_the_weights_of_its_original(tmp_path, name, raised):
    from safetensors.numpy import load_file

    folder = tiny_checkpoint(tmp_path / "original", f"{name}_text")
    original = load_file(add_mtp(folder, f"{name}_text", coarse_head) / "model.safetensors")
    path = converted(name, tmp_path, OLLAMA_ARCHIVE) if raised else changed(name, tmp_path, {})
    if not raised:  # as in the models of Ollama's library
        metadata, stored = read_parts(path)
        for key in stored:
            stored[key] -= key.startswith("mtp.") and key.endswith("_norm.weight")
        write_gguf(path, metadata, stored)
    tensors = read_gguf([path]).tensors
    head = {key: values for key, values in original.items() if key.startswith("mtp.")}
    assert {key for key in tensors if key.startswith("mtp.")} == head.keys()
    for key, values in head.items():
        np.testing.assert_allclose(tensors[key].as_float32(), values, atol=2e-3, err_msg=key)


@pytest.mark.parametrize(
    ("name", "pre"), [("gpt_oss", "gpt-4o"), ("ministral3", "tekken"), ("olmo3", "dbrx")]
)
def test_the_architecture_tells_the_pre_tokenizer(tmp_path, name, pre):
    model = read_gguf([converted(name, tmp_path, OLLAMA_ARCHIVE)])
    assert model.metadata["tokenizer.ggml.pre"] == pre


def test_gemma_gets_no_leading_space_and_has_its_tags_stops_and_template(tmp_path):
    tags = ["<start_of_turn>", "<end_of_turn>", "<table>"]
    settings = {"add_dummy_prefix": False, "user_defined_symbols": tags, **AS_IS}
    reference, lines = train_sentencepiece(
        tmp_path, model_type="bpe", vocab_size=300, byte_fallback=False, **settings
    )
    ids = range(reference.vocab_size())
    stated = {
        "model": "llama",
        "tokens": [*map(reference.id_to_piece, ids), "<image_soft_token>"],
        "scores": [*map(reference.get_score, ids), -1000.0],
        "token_type": [2, 3, 3, 3, 3, *(int(TokenType.NORMAL) for _ in ids[5:]), 4],
        "merges": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "eos_token_ids": [2, 9],
    }
    changes = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    model = read_gguf([changed("gemma3-1b", tmp_path, changes | {"tokenizer.chat_template": None})])
    tokenizer = gguf_tokenizer(model.metadata, "m")
    for text in ("in a <table> of names", *lines[:20]):
        assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
    assert tokenizer.backend.get_vocab_size() == 300
    assert set(model.generation_config["eos_token_id"]) == {2, 4, 9}
    turns = ("system", "Be brief."), ("user", "Hi "), ("assistant", "Yes?"), ("user", "Bye")
    assert tokenizer.render_chat([{"role": role, "content": text} for role, text in turns]) == (
        "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nYes?"
        "<end_of_turn>\n<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )
