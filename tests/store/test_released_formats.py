"""Every release must open the exports and packages of the formats before it, and answer alike."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qiln
from qiln.cli import main
from tests.fixtures import make_format_fixtures
from tests.fixtures.released.questions import ask, open_stored
from tests.support.encoders import edit_json
from tests.support.oracle import assert_logits_match

FIXTURES = Path(__file__).parents[1] / "fixtures"
# numpy's mel features differ in their last bit between machines, which can round an activation
# the other way. That moves a log-probability by up to 0.03.
ROUNDED_SPEECH = 0.1


def every(name, *patterns):
    found = [path for pattern in patterns for path in sorted(FIXTURES.glob(pattern))]
    assert found
    return pytest.mark.parametrize(name, found, ids=lambda path: str(path.relative_to(FIXTURES)))


def expected_of(folder):
    expected = json.loads((folder / "expected.json").read_text())
    if "questions" in expected:
        return expected
    # Formats 1 and 2 have one question each, whose kind goes unsaid.
    question = {"kind": "classify", "prompt": expected["prompt"]}
    answers = {weights: {"logits": each} for weights, each in expected["last_logits"].items()}
    if folder.name == "embedder":
        question["kind"] = "embed"
    elif "ids" in expected:
        question |= {"kind": "text", "adapter": "baked" if folder.name == "adapter" else None}
        answers = {weights: each | {"ids": expected["ids"]} for weights, each in answers.items()}
        answers["exact"]["tokens"] = expected["greedy"]
    return {"options": {}, "questions": [question], "answers": {k: [answers[k]] for k in answers}}


def assert_same_answer(got, want, tolerance=2e-3):
    for key, value in want.items():
        if key == "logits":
            assert_logits_match([got[key]], [value])
        elif key in ("logprobs", "scores", "starts"):
            np.testing.assert_allclose(got[key], value, atol=tolerance, err_msg=key)
        else:
            assert got[key] == value, key


def check(stored, weights="exact", **options):
    expected = expected_of(stored.parent)
    with open_stored(stored, **expected["options"], **options) as llm:
        for question, want in zip(expected["questions"], expected["answers"][weights], strict=True):
            if question["kind"] == "draft" and llm.options.target != "cpu":
                continue  # no other target speculates
            got = ask(llm, stored.parent, question)
            if question["kind"] == "sound" and weights != "exact":
                assert_same_answer(got, want, ROUNDED_SPEECH)
            else:
                assert_same_answer(got, want)


@every("package", "*/**/cpu-*", "*/**/onnxruntime", "*/torch")
def test_a_released_package_runs(package):
    check(package, package.name.partition("-")[2] or "exact")


@every("export", "*/**/export")
@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_a_released_export_compiles(export, target):
    check(export, target=target)


@every("export", "*/export", "format-[12]/*/export")
def test_a_released_export_runs_on_torch(export):
    """Not every one: torch is slow, and reads the same ops as cpu does."""
    check(export, target="torch")


@every("trained", "*/trained")
def test_a_released_head_classifies_and_may_be_trained_again(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "trained"))
    expected = expected_of(trained)
    (question,), (want,) = expected["questions"], expected["answers"]["exact"]
    with qiln.LLM("encoder", weights="exact", threads=1, adapters={"a": "head"}) as llm:
        (result,) = llm.classify([question["prompt"]], "a")
    assert_same_answer({"logits": result.logits, "label": result.label}, want)

    moved = shutil.copytree("head", tmp_path / "moved")
    edit_json(moved / "qiln-head.json", encoder=str(Path("encoder").absolute()))
    with qiln.LLM(moved, weights="exact", threads=1) as llm:
        assert_same_answer(ask(llm, trained, question), want)

    flags = "--prompts-file=known.csv", "--prompt-template={Body}", "--label-column=Team"
    assert main(["train", "encoder", *flags, "--weights=exact", "--threads=1", "--out=head"]) == 0


def test_making_fixtures_leaves_those_of_a_release_alone():
    with pytest.raises(SystemExit, match="never made again"):
        make_format_fixtures.main(FIXTURES / "format-1")
