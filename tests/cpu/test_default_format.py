"""Compiling measures its own error, and the default takes more bits until that is small."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

import qiln
from qiln import LLM
from qiln.cli import main
from qiln.measure.quality import builtin_text
from qiln.store.manifest import read_package
from qiln.targets.cpu import machine
from qiln.targets.cpu.compile import passages, proof
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.cpu.test_calibration import IDS, edited
from tests.support.checkpoints import BOS, tiny_checkpoint
from tests.support.encoders import TEXTS, reference_scores, scores, tiny_pooled
from tests.support.files import edit_json
from tests.support.oracle import mean_kl, reference_logits
from tests.support.quantised import gptq, requantised


def with_queries_times(factor, model, folder):
    """The larger they are, the sharper is attention, and the more rounding hurts."""

    def scale(tensors):
        for name, values in tensors.items():
            if name.endswith(("q_proj.weight", "query.weight")):
                values *= factor

    return edited(model, folder, scale)


@pytest.fixture(scope="module")
def sharp(tiny_llama, tmp_path_factory):
    return with_queries_times(2, tiny_llama, tmp_path_factory.mktemp("sharp") / "sharp")


def opened(model, reference=None, **options):
    """The package, and its KL from transformers on tokens that compiling has not seen."""
    with LLM(model, **options) as llm:
        assert llm.options.weights == llm.package.options.weights
        return llm.package, mean_kl(reference_logits(reference or model, IDS), llm.logits(IDS))


@pytest.mark.parametrize(("factor", "chosen"), [(0.3, "q6"), (2, "q8"), (40, "exact")])
def test_the_default_takes_the_bits_that_a_model_needs(
    tiny_llama, tmp_path, capsys, factor, chosen
):
    package, divergence = opened(with_queries_times(factor, tiny_llama, tmp_path / "model"))
    assert package.options.weights == chosen and divergence <= 0.02
    said = capsys.readouterr().err
    assert f"chose {chosen}: KL 0.0" in said and ("q6 is too coarse" in said) == (chosen != "q6")


@pytest.mark.parametrize("weights", ["q6", "mxfp6"])
def test_a_named_format_is_obeyed_and_its_kl_is_that_of_transformers(sharp, weights):
    with LLM(sharp, weights=weights, kv="float32") as llm:
        texts = passages.held_out(llm.info, llm.tokenizer)
        measured = np.mean([mean_kl(reference_logits(sharp, t), llm.logits(t)) for t in texts])
        assert llm.options.weights == weights and measured > 0.02
        assert llm.package.details["accuracy"]["text"]["mean"] == pytest.approx(measured, rel=0.01)


def test_the_choice_is_found_again_and_inspect_shows_it(sharp, tmp_path, capsys, monkeypatch):
    named, cached = qiln.compile(sharp, weights="q6"), qiln.compile(sharp)
    out = qiln.compile(sharp, tmp_path / "package")
    monkeypatch.setattr(proof, "_error", None)
    capsys.readouterr()
    assert qiln.compile(sharp) == cached != named and qiln.compile(sharp, out) == out
    assert "compiling" not in capsys.readouterr().err
    assert opened(out, sharp, weights="q8")[1] == opened(sharp)[1]
    mean = read_package(out).details["accuracy"]["text"]["mean"]
    for model in (out, sharp):
        assert main(["inspect", str(model)]) == 0
        assert f"KL {mean:.4f}" in capsys.readouterr().out
    assert main(["inspect", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["formats"] == {"weights": "q8"}


def test_a_sparse_model_gets_more_bits_before_its_routers_first(tmp_path):
    model = tiny_checkpoint(tmp_path, "gpt_oss", tokenizer=False)
    package, divergence = opened(model)
    assert package.details["formats"] == {"weights": "q6", "dense": "q8"}
    assert divergence <= 0.02 < opened(model, weights="q6")[1]


def test_a_quantised_checkpoint_keeps_its_values_unless_its_activations_suffer(
    tiny_llama, tmp_path
):
    settings = {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}
    for factor in 1, 40:
        model = with_queries_times(factor, tiny_llama, tmp_path / f"gptq{factor}")
        floats = shutil.copytree(model, tmp_path / f"floats{factor}")
        requantised(model, floats, {"quant_method": "gptq", **settings}, partial(gptq, **settings))
        package, divergence = opened(model, floats)
        assert (package.options.weights == "checkpoint") == (factor == 1) and divergence <= 0.02


@pytest.mark.parametrize(("factor", "chosen"), [(1, "q8"), (60, "exact")])
def test_an_embedder_is_judged_by_its_cosines(tmp_path, factor, chosen):
    model = with_queries_times(factor, tiny_pooled(tmp_path / "plain"), tmp_path / "model")
    with LLM(model) as llm, LLM(model, weights="exact") as exact:
        assert llm.options.weights == chosen
        a, b = (each.embed(TEXTS) for each in (llm, exact))
    assert ((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))).mean() > 0.998


def test_a_classifier_is_judged_by_its_labels(tmp_path):
    plain = tiny_pooled(tmp_path / "plain", task="ForSequenceClassification", num_labels=5)
    model = with_queries_times(60, plain, tmp_path / "sharp")

    def amplify(tensors):
        tensors["classifier.weight"] *= 3

    model = edited(model, tmp_path / "model", amplify)
    with LLM(model) as llm, LLM(plain) as usual:
        assert (llm.options.weights, usual.options.weights) == ("exact", "q8")
        assert mean_kl(reference_scores(model, TEXTS), scores(llm.classify(TEXTS))) < 1e-3


def test_sure_answers_do_not_hide_a_classifiers_error(tmp_path):
    plain = tiny_pooled(tmp_path / "plain", task="ForSequenceClassification", num_labels=2)

    def make_sure(tensors):
        tensors["classifier.weight"] *= 30
        tensors["classifier.bias"][:] = 1000, -1000

    model = edited(plain, tmp_path / "model", make_sure)
    with LLM(model) as llm, LLM(model, weights="q8") as rounded:
        want, got = reference_scores(model, TEXTS), scores(rounded.classify(TEXTS))
        assert mean_kl(want, got) < 1e-6 and np.abs(got - want).max() > 0.1
        assert llm.options.weights == "exact"


def test_an_entailment_model_is_judged_on_pairs(tmp_path):
    labels = dict(enumerate(["contradiction", "neutral", "entailment"]))
    model = tiny_pooled(tmp_path, task="ForSequenceClassification", id2label=labels)
    with LLM(model) as llm:
        pairs = passages.held_out(llm.info, llm.tokenizer)
        separator = llm.tokenizer.special_ids["[SEP]"]
    assert len(pairs) == 16 and max(ids.count(separator) for ids in pairs) == 2


def test_without_the_memory_for_more_bits_it_warns(sharp, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("QILN_HOME", str(tmp_path))
    monkeypatch.setattr(
        "qiln.targets.cpu.compile.packing.MOST_OF_MEMORY", 1 / machine.total_memory()
    )
    assert opened(sharp)[0].options.weights == "q6"
    assert "needs more bits than q6" in capsys.readouterr().err


def test_no_two_of_the_built_in_texts_share_a_phrase():
    def phrases(text):
        words = text.lower().split()
        return {tuple(words[i : i + 4]) for i in range(len(words) - 3)}

    seen, unseen = (" ".join(passages.builtin_passages(*n)) for n in ([], ["held_out.txt"]))
    assert not phrases(seen) & phrases(builtin_text())
    assert not phrases(unseen) & (phrases(seen) | phrases(builtin_text()))


@pytest.mark.parametrize(
    ("tokenizer_adds", "template", "begins"),
    [
        (True, "{{ messages[0].content }}", True),
        (False, "{{ bos_token }}{{ messages[0].content }}", True),
        (False, "{{ bos_token }}user {{ messages[0].content }}{{ bos_token }}assistant", False),
        (False, "{{ messages[0].content }}", False),
    ],
    ids=["tokenizer", "template", "every turn", "neither"],
)
def test_passages_and_windows_begin_with_bos_if_prompts_or_chats_do(
    tiny_llama, tmp_path, monkeypatch, tokenizer_adds, template, begins
):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_json(model / "tokenizer_config.json", chat_template=template)
    if not tokenizer_adds:
        edit_json(model / "tokenizer.json", post_processor=None)
    windows = []

    def logits(llm, ids, plain=LLM.logits):
        windows.append(ids)
        return plain(llm, ids)

    monkeypatch.setattr(LLM, "logits", logits)
    assert main(["check", str(model), "--weights", "exact"]) == 0
    tokenizer, info = load_tokenizer(model), qiln.pipeline.recipe_for(model).model.info
    read = [token for ids in windows[::2] for token in ids if token != BOS]
    assert len(windows) > 4 and read == tokenizer.encode(builtin_text(), False)[: 768 - begins]
    for text in (None, builtin_text()):
        windows += passages.passages(info, tokenizer, text)
    for ids in windows + passages.held_out(info, tokenizer):
        assert (ids[0] == BOS, ids.count(BOS)) == (begins, begins)
