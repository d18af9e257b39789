"""`qiln train` on an embedder, and what can be done with its folder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qiln as package
from qiln import LLM, QilnError
from qiln.llm.classify import probabilities
from qiln.training.head import assign_folds, fit_head
from qiln.training.logistic import Features, fit
from qiln.training.scores import score
from tests.cluster.conftest import cluster  # noqa: F401
from tests.labels.conftest import WORDS, json_lines, tickets, write_csv
from tests.support.encoders import TEXTS, assert_close, scores, tiny_pooled
from tests.support.serving import qiln_command, server_process

TRAIN = "--prompts-file=known.csv", "--prompt-template={Body}", "--label-column=team", "--out=out"
NEW = [text for text, _ in tickets(40, seed=1)]


def clusters(count, seed=0):
    rng = np.random.default_rng(seed)
    classes = rng.choice(4, count, p=[0.55, 0.25, 0.15, 0.05])
    centres = np.random.default_rng(9).normal(size=(4, 24)) * 0.4
    noise = rng.normal(size=(count, 24)) * np.geomspace(0.5, 3, 24)
    return (centres[classes] + noise + 5).astype(np.float32), classes


def test_the_fit_is_scikit_learns():
    from sklearn.linear_model import LogisticRegression

    vectors, classes = clusters(500)
    features, start = Features(vectors), np.zeros((4, 25), np.float32)
    weight, bias = features.on_vectors(fit(features.rows, classes, features.variances, 2, start))
    scaled = vectors / np.sqrt(vectors.var(axis=0).sum())
    want = LogisticRegression(C=1 / 2, tol=1e-8, max_iter=5000).fit(scaled, classes)
    got = np.stack([probabilities(row) for row in vectors @ weight.T + bias])
    assert np.abs(got - want.predict_proba(scaled)).max() < 0.01


def test_the_scores_and_the_confidence_hold_on_new_rows():
    from sklearn.metrics import precision_recall_fscore_support

    (vectors, classes), (new, wanted) = clusters(1500), clusters(5000, seed=1)
    fitted = fit_head(vectors, classes, assign_folds(list(map(str, range(1500))), classes, 0))
    got = score("abcd", classes, fitted.held_out, fitted.logits, fitted.penalty)
    probs = np.stack([probabilities(row) for row in new @ fitted.weight.T + fitted.bias])
    right, confidence = probs.argmax(axis=1) == wanted, probs.max(axis=1)
    assert got.largest_label_accuracy + 0.1 < got.accuracy == pytest.approx(right.mean(), abs=0.03)
    for part in np.array_split(np.argsort(confidence), 3):
        assert confidence[part].mean() == pytest.approx(right[part].mean(), abs=0.04)
    held_out = classes[fitted.held_out], fitted.logits.argmax(axis=1)
    precision, recall, *_ = precision_recall_fscore_support(*held_out)
    assert [each.precision for each in got.labels] == pytest.approx(precision)
    assert [each.recall for each in got.labels] == pytest.approx(recall)


def test_copies_of_a_text_do_not_raise_the_score():
    rng = np.random.default_rng(0)
    vectors, classes = rng.normal(size=(80, 64)).astype(np.float32), rng.integers(2, size=80)
    vectors, classes, texts = np.tile(vectors, (4, 1)), np.tile(classes, 4), list(range(80)) * 4
    fitted = fit_head(vectors, classes, assign_folds(list(map(str, texts)), classes, 0))
    assert (fitted.logits.argmax(axis=1) == classes[fitted.held_out]).mean() < 0.7


def test_from_a_messy_table_to_labels(qiln, encoder):
    rows = [*tickets(200), ("refund", " BILLING"), ("box", ""), ("truck", "#N/A"), ("", "access")]
    write_csv("known.csv", rows)
    status, out, err = qiln("train", encoder, *TRAIN)
    assert status == 0 and "Always guessing 'billing': 50.2%" in out and "taken for" in out
    assert "'billing' and ' BILLING' are one label" in err
    assert "2 rows are left out (203, 204): no label" in err and "1 row is left out (205)" in err
    report = json.loads(qiln("train", encoder, *TRAIN, "--json")[1])
    assert [each["label"] for each in report["labels"]] == sorted(WORDS)
    write_csv("new.csv", tickets(100, seed=1))
    status, out, _ = qiln("classify", "out", "--prompts-file=new.csv", "--prompt-template={Body}")
    accuracy = np.mean([row["label"] == row["Team"] for row in json_lines(out)])
    assert status == 0 and 0.75 < accuracy == pytest.approx(report["accuracy"], abs=0.1)


def test_a_head_needs_no_torch(encoder, tmp_path):
    write_csv(tmp_path / "known.csv", tickets(30))
    code = "import sys; sys.modules['torch'] = None; from qiln.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", code, "train", encoder, *TRAIN], cwd=tmp_path, check=True)


def test_a_head_is_a_model_and_an_adapter(encoder, teams, tmp_path):
    from safetensors.numpy import load_file
    from sentence_transformers import SentenceTransformer

    saved = load_file(teams / "head.safetensors")
    vectors = SentenceTransformer(str(encoder), device="cpu").encode(NEW, prompt="to: ")
    want = vectors @ saved["weight"].T + saved["bias"]
    with LLM(encoder, weights="exact", threads=1, adapters={"a": teams, "b": teams}) as llm:
        assert_close(scores(llm.classify(NEW, ["a", "b"] * 20)), want)
        assert llm.embed(NEW).shape == vectors.shape
    onnx = package.export(teams, tmp_path / "export")
    for model, target, adapters in (
        (teams, "cpu", {}),
        (onnx, "onnxruntime", {}),
        (encoder, "onnxruntime", {"a": teams}),
    ):
        with LLM(model, target=target, weights="exact", threads=1, adapters=adapters) as llm:
            got = llm.classify(NEW, next(iter(adapters), None))
        assert_close(scores(got), want)
        assert got[0].labels == tuple(sorted(WORDS))


def test_a_head_refuses_another_encoder(qiln, encoder, tmp_path):
    write_csv("known.csv", tickets(30))
    qiln("train", shutil.copytree(encoder, "encoder"), *TRAIN)
    tiny_pooled(tmp_path / "encoder", seed=1)
    with pytest.raises(QilnError, match="has changed since"):
        LLM("out")
    assert "trained on other vectors" in qiln("classify", "out", *TRAIN[:2])[2]
    shutil.rmtree("encoder")
    assert "not on this machine" in qiln("classify", "out", *TRAIN[:2])[2]
    assert qiln("classify", encoder, "--adapter=a=out", *TRAIN[:2])[0] == 0
    Path("out/head.safetensors").write_bytes(b"cut")
    assert "is damaged" in qiln("classify", encoder, "--adapter=a=out", *TRAIN[:2])[2]


@pytest.mark.parametrize(
    ("rows", "flag", "message"),
    [
        ([(t, "a") for t in NEW], "-q", "two labels or more, and the 40 rows have: 'a' 40"),
        (tickets(9), "-q", "too few rows"),
        (tickets(30), "--label-column=Teams", "did you mean Team?"),
        (tickets(30), "--prompt-template={Body} {Team}", "which is the answer"),
        (tickets(30), "--epochs=2", "--epochs is for decoders"),
    ],
)
def test_refusals_leave_nothing(qiln, encoder, rows, flag, message):
    write_csv("known.csv", rows)
    status, _, err = qiln("train", encoder, *TRAIN, flag)
    assert status == 2 and message in err and not Path("out").exists()


def test_only_its_own_files_are_replaced(qiln, encoder):
    write_csv("known.csv", tickets(30))
    theirs = Path(shutil.copytree(encoder, "theirs"))
    assert "did not write" in qiln("train", encoder, *TRAIN, "--out=theirs")[2]
    assert sorted(f.name for f in theirs.iterdir()) == sorted(f.name for f in encoder.iterdir())
    qiln("train", encoder, *TRAIN)
    Path("out/notes.txt").write_text("mine")
    assert qiln("train", encoder, *TRAIN, "--seed=1")[0] == 0 and Path("out/notes.txt").exists()
    Path("out/head.safetensors").write_text("mine")
    assert "did not write" in qiln("train", encoder, *TRAIN)[2]


def test_the_server_has_heads_labels_and_tags(encoder, teams, tagger, entailer, tmp_path):
    copy = shutil.copytree(teams, tmp_path / "copy")
    models = teams, tagger, entailer, copy
    asked = {"labels": ["cat", "dog"], "multi_label": True}
    with server_process(tmp_path / "log", *models, "--weights=exact") as server:

        def post(route, **body):
            return server.http.post(route, json={"input": TEXTS, **body}).json()

        by_head, tagged = post("/classify"), post("/tag")
        assert post("/classify", model=str(copy))["data"] == by_head["data"]
        named = post("/classify", model=str(entailer), **asked)
        many = post("/classify", input=TEXTS * 9, labels=list(map(str, range(500))))
    assert (tmp_path / "log").read_text().count(f" of {encoder.name}\n") == 1  # it is loaded once
    assert "over the limit" in many["error"]["message"]
    for model, reply, settings in ((teams, by_head, {}), (entailer, named, asked)):
        with LLM(model, weights="exact", threads=1) as llm:
            want = scores(llm.classify(TEXTS, **settings))
        assert_close(np.array([each["logits"] for each in reply["data"]]), want)
    with LLM(tagger, weights="exact", threads=1) as llm:
        want = [list(map(vars, each)) for each in llm.tag(TEXTS)]
    assert [each["entities"] for each in tagged["data"]] == want


def test_heads_join_their_encoder_if_the_server_names_it(encoder, teams):
    from qiln.serve.models.bases import on_their_bases
    from qiln.serve.models.offer import Offer

    named = {"a": teams, "base": encoder, "b": teams}
    (offer,) = on_their_bases([Offer(name, {"model": str(x)}) for name, x in named.items()])
    assert (offer.name, offer.adapter, offer.adapters) == ("base", None, ("a", "b"))


@pytest.mark.slow
def test_a_cluster_gives_the_same_labels(qiln, teams, cluster):  # noqa: F811
    write_csv("known.csv", tickets(300))
    command = qiln_command("classify", str(teams), *TRAIN[:2], "--ray", cluster.address)
    there = subprocess.run(command, capture_output=True, text=True)
    assert (there.returncode, there.stdout) == qiln("classify", teams, *TRAIN[:2])[:2], there.stderr
