"""A model's or adapter's own files decide its vectors and scores, as in their libraries."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize

import qiln
from qiln import LLM
from qiln.cli import main
from qiln.errors import AdapterError, CheckpointError, RequestError, UnsupportedError
from tests.support.encoders import (
    TEXTS,
    assert_close,
    sentence_folder,
    tiny_pooled,
)
from tests.support.files import edit_json

EXACT = {"weights": "exact"}
PROMPTED = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}


def sentence_adapter(folder, base, *modules, **settings):
    """A LoRA as sentence-transformers saves it. Returns that library's model of it."""
    torch.manual_seed(1)
    model = sentence_folder(folder.with_name(f"{folder.name}-base"), base, *modules, **settings)
    model.add_adapter(LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def adapters(bare, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    kinds = {
        "unit": (["mean", Normalize()], PROMPTED),
        "cls": (["cls"], {"truncate_dim": 20}),
        "skipping": (["mean"], {**PROMPTED, "include_prompt": False}),
        "max": (["max", Normalize()], {}),
    }
    return {
        name: (root / name, sentence_adapter(root / name, bare, *modules, **settings))
        for name, (modules, settings) in kinds.items()
    }


def test_each_adapter_pools_as_it_was_saved_and_so_does_the_base(bare, adapters, tmp_path):
    base = sentence_folder(tmp_path / "base", bare, "mean", Normalize())
    folders = {name: folder for name, (folder, _) in adapters.items()}
    with LLM(tmp_path / "base", adapters=folders, **EXACT) as llm:
        assert_close(llm.embed(TEXTS), base.encode(TEXTS))
        for name, (_, model) in adapters.items():
            assert_close(llm.embed(TEXTS, name), model.encode(TEXTS))
        names = ["unit", None, "max", "skipping"]
        alone = [llm.embed(TEXTS[0], name)[0] for name in names]
        assert np.array_equal(llm.embed([TEXTS[0]] * 4, names), alone)
        with pytest.raises(RequestError, match="different widths"):
            llm.embed(TEXTS[:2], ["cls", "max"])


def test_an_adapter_that_comes_later_is_served_or_refused(bare, adapters):
    with LLM(bare, **EXACT) as llm:
        llm.load_adapter("unit", adapters["unit"][0])
        assert_close(llm.embed(TEXTS, "unit"), adapters["unit"][1].encode(TEXTS))
        with pytest.raises(AdapterError, match=r"its own pooling.*pooling_by_adapter"):
            llm.load_adapter("cls", adapters["cls"][0])


def test_an_adapter_in_the_models_place_has_its_prompts(adapters, tmp_path):
    (folder, model), texts, out = adapters["skipping"], tmp_path / "in.txt", tmp_path / "out.jsonl"
    texts.write_text("the cat sat\n")
    flags = ["--prompts-file", texts, "--output", out, "--prompt-name", "query"]
    assert main(list(map(str, ["embed", folder, *flags, "--weights", "exact"]))) == 0
    assert_close(np.array(json.loads(out.read_text())["embedding"]), model.encode("the cat sat"))


def test_an_adapters_dense_layer_and_longest_text(bare, tmp_path):
    sentence_folder(tmp_path / "base", bare, "mean", Dense(32, 24))
    sentence_adapter(tmp_path / "a", bare, "mean", Dense(32, 24), Normalize())
    edit_json(tmp_path / "a/sentence_bert_config.json", max_seq_length=5)
    want = SentenceTransformer(str(tmp_path / "a"), device="cpu").encode(TEXTS)
    with LLM(tmp_path / "base", adapters={"a": tmp_path / "a"}, **EXACT) as llm:
        assert_close(llm.embed(TEXTS, "a", truncate=True), want)


def test_an_adapter_makes_an_embedder_of_a_decoder(tmp_path):
    base = tiny_pooled(tmp_path / "base", "qwen3", tie_word_embeddings=True)
    models = {m: sentence_adapter(tmp_path / m, base, m) for m in ("lasttoken", "mean")}
    folders = {mode: tmp_path / mode for mode in models}
    with LLM(base, adapters=folders, kv="float32", prefill_chunk=4, **EXACT) as llm:
        for mode, model in models.items():
            assert_close(llm.embed(TEXTS, mode), model.encode(TEXTS))


def test_an_export_holds_one_pooling(adapters):
    folder, _ = adapters["unit"]
    assert qiln.export(folder.with_name("unit-base"), adapters={"a": folder}).exists()
    with pytest.raises(AdapterError, match="an export holds one"):
        qiln.export(folder.with_name("max-base"), adapters={"a": folder})


def test_a_folder_without_its_list_of_modules_is_refused(embedder, adapters, bare, tmp_path):
    for name, whole in (("model", embedder[0]), ("adapter", adapters["max"][0])):
        shutil.copytree(whole, tmp_path / name, ignore=shutil.ignore_patterns("modules.json"))
    with pytest.raises(CheckpointError, match=r"lacks modules\.json"):
        LLM(tmp_path / "model")
    with pytest.raises(AdapterError, match=r"lacks modules\.json"):
        LLM(bare, adapters={"a": tmp_path / "adapter"})


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("sentence_roberta_config.json", {"max_seq_length": 5}),
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}),
        (
            "sentence_bert_config.json",
            {"tokenizer_args": {"model_max_length": 5, "truncation_side": "left"}},
        ),
    ],
)
def test_how_the_library_loads_the_model(embedder, tmp_path, file, settings):
    folder = shutil.copytree(embedder[0], tmp_path / "model")
    (folder / "sentence_bert_config.json").rename(folder / file)
    edit_json(folder / file, **settings)
    want = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert np.abs(want - embedder[1].encode(TEXTS)).max() > 0.01
    with LLM(folder, **EXACT) as llm:
        assert_close(llm.embed(TEXTS, truncate=True), want)


@pytest.mark.parametrize(
    "settings", [{"transformer_task": "fill-mask"}, {"tokenizer_args": {"add_eos_token": True}}]
)
def test_other_ways_of_loading_are_named(embedder, tmp_path, settings):
    folder = shutil.copytree(embedder[0], tmp_path / "model")
    edit_json(folder / "sentence_bert_config.json", **settings)
    with pytest.raises(UnsupportedError, match=next(iter(settings))):
        LLM(folder)


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_probabilities_are_those_of_the_pipeline(classifier, tmp_path, problem):
    from transformers import pipeline

    folder = shutil.copytree(classifier, tmp_path / "model")
    edit_json(folder / "config.json", problem_type=problem)
    judged = pipeline("text-classification", str(folder), top_k=None)(TEXTS)
    with LLM(folder, **EXACT) as llm:
        for got, want in zip(llm.classify(TEXTS), judged, strict=True):
            scores = {each["label"]: each["score"] for each in want}
            assert_close(got.probs, np.array([scores[label] for label in got.labels]))


def test_a_cross_encoder_cuts_the_end_that_its_tokenizer_says(reranker, tmp_path):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(
        str(reranker), device="cpu", max_length=8, activation_fn=torch.nn.Identity()
    )
    pairs = [(TEXTS[0], text) for text in TEXTS]
    model.save(str(tmp_path), create_model_card=False)
    edit_json(tmp_path / "tokenizer_config.json", truncation_side="left")
    want = CrossEncoder(str(tmp_path), device="cpu").predict(pairs)
    assert np.abs(want - model.predict(pairs)).max() > 0.01
    with LLM(tmp_path, **EXACT) as llm:
        assert_close(llm.rerank(TEXTS[0], TEXTS, truncate=True), want)
