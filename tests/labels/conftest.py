import csv
import json
import random

import pytest

from qiln.cli import main
from tests.support.encoders import TEXTS, tiny_pooled, tokenised

WORDS = {
    "billing": ["invoice", "refund", "charge", "price"],
    "shipping": ["parcel", "truck", "delay", "box"],
    "access": ["login", "password", "locked", "user"],
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ '\n' }}{% endif %}"
)
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def tickets(count, seed=0):
    """Each has words of its own team's, and now and then another's."""
    rng, everything = random.Random(seed), [word for each in WORDS.values() for word in each]
    teams = [[*WORDS, "billing"][n % 4] for n in range(count)]
    return [
        (" ".join([*rng.choices(WORDS[team], k=3), *rng.choices(everything, k=1)]), team)
        for team in teams
    ]


def write_csv(path, rows, header=("Body", "Team")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def json_lines(text):
    return list(map(json.loads, text.splitlines()))


def tiny_tagger(folder, family):
    """Its bias is set so that every label is about as common, which a random one is not."""
    import torch
    from transformers import AutoModelForTokenClassification

    tiny_pooled(folder, family, "ForTokenClassification", id2label=dict(enumerate(TAGS)))
    model = AutoModelForTokenClassification.from_pretrained(folder)
    with torch.no_grad():
        logits = model(**tokenised(folder, [" ".join(TEXTS)])).logits[0]
        model.classifier.bias -= logits.mean(dim=0)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return tiny_pooled(tmp_path_factory.mktemp("labels") / "encoder")


@pytest.fixture(scope="session")
def entailer(encoder):
    labels = dict(enumerate(["contradiction", "neutral", "Entailment"]))
    names = {"id2label": labels, "label2id": {name: n for n, name in labels.items()}}
    return tiny_pooled(encoder.parent / "entailer", "bert", "ForSequenceClassification", **names)


@pytest.fixture(scope="session")
def tagger(encoder):
    return tiny_tagger(encoder.parent / "tagger", "bert")


@pytest.fixture(scope="session")
def teams(encoder):
    """A trained head's folder."""
    known, out = write_csv(encoder.parent / "known.csv", tickets(200)), encoder.parent / "teams"
    flags = [f"--prompts-file={known}", "--prompt-template={Body}", "--label-column=Team"]
    assert main(["train", str(encoder), *flags, "--prompt=to: ", f"--out={out}", "-q"]) == 0
    return out


@pytest.fixture
def qiln(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        return main([*map(str, words), "--threads=1"]), *capsys.readouterr()

    return run
