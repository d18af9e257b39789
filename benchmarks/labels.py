"""From labelled rows to labels for new ones, beside sentence-transformers with scikit-learn.

python -m benchmarks.labels TRAIN.csv TEST.csv [--text text] [--label category] [--rounds N]

The defaults suit BANKING77 (Casanueva et al., 2020, CC BY 4.0), which is in the folder
banking_data of https://github.com/PolyAI-LDN/task-specific-datasets.

Each job is timed as whole processes, with the model already downloaded. Qiln's is `qiln train`,
which also chooses its penalty, and `qiln classify`; its first round compiles the model too. The
peer fits once, with the C that an untimed run found best on the test rows themselves.
"""

import argparse
import csv
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEER = """
import csv, json, sys
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

model, train, test, *choices = sys.argv[1:]
(texts, labels), (new, wanted) = (
    zip(*list(csv.reader(open(name, encoding="utf-8", newline="")))[1:]) for name in (train, test)
)
encoder = SentenceTransformer(model, device="cpu")
vectors, new = encoder.encode(list(texts)), encoder.encode(list(new))
fits = {c: LogisticRegression(C=float(c), max_iter=1000).fit(vectors, labels) for c in choices}
print(json.dumps({c: fit.score(new, wanted) for c, fit in fits.items()}))
"""


def copy_rows(source, destination, text, label, most=None):
    with open(source, encoding="utf-8", newline="") as file:
        rows = [(row[text], row[label]) for row in csv.DictReader(file)]
    rows = random.Random(0).sample(rows, min(most or len(rows), len(rows)))
    with open(destination, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "wanted"), *rows])
    return destination


def timed(*commands, **environment):
    """The last one's output, and the seconds on the clock and on the CPU."""
    used, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), perf_counter()
    for words in commands:
        command = [sys.executable, *map(str, words)]
        out = subprocess.check_output(command, text=True, env={**os.environ, **environment})
    return out, perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def with_qiln(model, train, test, folder):
    """The labelled rows, and the seconds."""
    flags, head = ["--prompt-template={text}", "--quiet"], folder / "head"
    fit = ["train", model, f"--prompts-file={train}", "--label-column=wanted", f"--out={head}"]
    use = ["classify", head, f"--prompts-file={test}", "--truncate"]
    commands = (["-m", "qiln", *words, *flags] for words in (fit, use))
    out, *seconds = timed(*commands, QILN_HOME=str(folder / "cache"))
    return list(map(json.loads, out.splitlines())), *seconds


def with_peer(model, train, test, *choices):
    """The accuracy for each C, and the seconds."""
    out, *seconds = timed(["-c", PEER, model, train, test, *choices], HF_HUB_OFFLINE="1")
    return json.loads(out), *seconds


def accuracy(rows):
    return statistics.fmean(row["label"] == row["wanted"] for row in rows)


def downloaded(model):
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--text", default="text")
    parser.add_argument("--label", default="category")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, help="take only so many rows of each file")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = downloaded(args.model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = [
            copy_rows(source, folder / f"{n}.csv", args.text, args.label, args.rows)
            for n, source in enumerate((args.train, args.test))
        ]
        by_c = with_peer(model, *files, 1, 10, 100)[0]
        print("scikit-learn:", ", ".join(f"{share:.2%} at C={c}" for c, share in by_c.items()))
        for number in range(args.rounds):
            rows, ours, our_cpu = with_qiln(model, *files, folder)
            _, theirs, their_cpu = with_peer(model, *files, max(by_c, key=by_c.get))
            print(
                f"round {number + 1}: Qiln {ours:.1f} s ({our_cpu:.1f} of CPU), the peer "
                f"{theirs:.1f} s ({their_cpu:.1f} of CPU): {theirs / ours:.2f} times as fast"
            )
    confidence = statistics.fmean(row["confidence"] for row in rows)
    print(f"Qiln: {accuracy(rows):.2%} of {len(rows)} rows, at a confidence of {confidence:.2%}")


if __name__ == "__main__":
    main()
