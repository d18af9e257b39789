"""Embeds texts of mixed lengths, beside ONNX Runtime, llama.cpp and sentence-transformers.

python -m benchmarks.embeddings speed --folder PLACE [--llama LLAMA_CPP] [--rounds N]
python -m benchmarks.embeddings memory

Tokenising counts, and loading does not. The peers' files are kept in PLACE for the next run.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

from qiln import LLM

MODEL = "sentence-transformers/all-MiniLM-L6-v2"  # pooled by the mean, and normalised
BATCH = 32
PRINTED = 100  # of llama.cpp's vectors
INPUTS = "input_ids", "attention_mask", "token_type_ids"


def mixed_texts(count, typical_words=30):
    """From a query's length to a passage's: log-normal, from 3 to 180 words of prose."""
    rng = random.Random(0)
    prose = files("qiln.measure").joinpath("prose.txt").read_text(encoding="utf-8")
    sentences, texts = re.split(r"(?<=\.)\s+", prose), []
    for _ in range(count):
        length = min(max(round(typical_words * rng.lognormvariate(0, 0.8)), 3), 180)
        texts.append(" ".join(" ".join(rng.sample(sentences, 20)).split()[:length]))
    return texts


def export_for_onnx_runtime(model, folder):
    """BERT in ONNX Runtime's fused ops, which its optimiser no longer finds in a traced model."""
    import onnx
    from onnx import helper, numpy_helper
    from onnxruntime.quantization import quantize_dynamic
    from safetensors.numpy import load_file

    weights = load_file(f"{model}/model.safetensors")
    config = json.loads(Path(model, "config.json").read_text())
    nodes, stored, norm = [], [], {"epsilon": config["layer_norm_eps"]}

    def add(kind, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else f"w{len(stored) + n}" for n, x in enumerate(inputs)]
        stored.extend(zip(names, inputs, strict=True))
        made = [f"v{len(nodes)}_{n}" for n in range(outputs)]
        domain = "" if kind == "MatMul" else "com.microsoft"
        nodes.append(helper.make_node(kind, names, made, made[0], domain=domain, **attributes))
        return made if outputs > 1 else made[0]

    def both(module):
        return weights[f"{module}.weight"].T, weights[f"{module}.bias"]

    def joined(x, branch, module):
        matrix, bias = both(f"{module}.dense")
        gain_and_bias = both(f"{module}.LayerNorm")
        branch = add("MatMul", branch, matrix)
        return add("SkipLayerNormalization", branch, x, *gain_and_bias, bias, **norm)

    kinds = "word", "position", "token_type"
    tables = [weights[f"embeddings.{kind}_embeddings.weight"] for kind in kinds]
    inputs = "input_ids", "token_type_ids", *tables, *both("embeddings.LayerNorm"), "attention_mask"
    x, lengths = add("EmbedLayerNormalization", *inputs, outputs=2, **norm)
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        qkv = (both(f"{layer}.attention.self.{part}") for part in ("query", "key", "value"))
        fused = [np.concatenate(each, -1) for each in zip(*qkv, strict=True)]
        mixed = add("Attention", x, *fused, lengths, num_heads=config["num_attention_heads"])
        x = joined(x, mixed, f"{layer}.attention.output")
        matrix, bias = both(f"{layer}.intermediate.dense")
        x = joined(x, add("BiasGelu", add("MatMul", x, matrix), bias), f"{layer}.output")
    graph = helper.make_graph(
        nodes,
        "bert",
        [helper.make_tensor_value_info(n, onnx.TensorProto.INT32, ["b", "t"]) for n in INPUTS],
        [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["b", "t", "w"])],
        [numpy_helper.from_array(w, name) for name, w in stored if not isinstance(w, str)],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "float32.onnx")
    quantize_dynamic(
        *(folder / "float32.onnx", folder / "int8.onnx", ["MatMul", "Attention"]),
        per_channel=True,
        reduce_range=True,  # or its products saturate on processors without VNNI
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def onnx_runtime(path, model, threads):
    import onnxruntime
    from tokenizers import Tokenizer

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts):
        rows = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = sorted(range(len(rows)), key=lambda n: len(rows[n])), {}
        for first in range(0, len(order), BATCH):
            batch = order[first : first + BATCH]
            ids = np.zeros((len(batch), len(rows[batch[-1]])), np.int32)
            mask = np.zeros_like(ids)
            for row, index in enumerate(batch):
                ids[row, : len(rows[index])], mask[row, : len(rows[index])] = rows[index], 1
            (states,) = session.run(None, dict(zip(INPUTS, (ids, mask, 0 * ids), strict=True)))
            vectors.update(zip(batch, (mask[:, None].astype("f") @ states)[:, 0], strict=True))
        return np.stack([vectors[index] for index in range(len(rows))])

    return embed


def llama_cpp(llama, model, folder, threads):
    gguf = folder / "q8_0.gguf"
    if not gguf.exists():
        converter = [sys.executable, llama / "convert_hf_to_gguf.py", model, "--outtype", "q8_0"]
        subprocess.run([*converter, "--outfile", gguf], check=True, capture_output=True)

    def run(texts, output):
        (folder / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
        command = [llama / "build/bin/llama-embedding", "-m", gguf, "-f", folder / "texts.txt"]
        command += ["-t", str(threads), "-c", "512", "-b", "512", "--embd-output-format", output]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def measure(texts):
        """Neither its start nor its printing counts, so the vectors come from another run."""
        seconds = timed(partial(run, output="none"), texts)[0]
        seconds -= timed(partial(run, output="none"), texts[:1])[0]
        rows = re.findall(r"\[[^][]+\]", run(texts[:PRINTED], "array"))  # it may lose the last
        return seconds, np.array([json.loads(row) for row in rows], np.float32)

    return measure


def timed(embed, texts):
    began = perf_counter()
    vectors = embed(texts)
    return perf_counter() - began, vectors


def speed(args):
    import torch
    from sentence_transformers import SentenceTransformer

    from qiln.pipeline import recipe_for

    torch.set_num_threads(args.threads)
    model, folder, texts = str(recipe_for(MODEL).folder), args.folder, mixed_texts(args.texts)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "int8.onnx").exists():
        export_for_onnx_runtime(model, folder)
    llm = LLM(MODEL, threads=args.threads)
    engines = {"sentence-transformers": SentenceTransformer(model, device="cpu").encode}
    engines["Qiln"] = llm.embed
    for kind in ("int8", "float32"):
        engines[f"ONNX Runtime {kind}"] = onnx_runtime(folder / f"{kind}.onnx", model, args.threads)
    engines = {name: partial(timed, embed) for name, embed in engines.items()}
    if args.llama:
        engines["llama.cpp Q8_0"] = llama_cpp(args.llama, model, folder, args.threads)
    print(f"{len(texts)} texts, {sum(len(llm.tokenizer.encode(text)) for text in texts)} tokens")
    seconds, want = {name: [] for name in engines}, None
    for _ in range(args.rounds):
        for name, measure in engines.items():
            measure(texts[:BATCH])
            taken, got = measure(texts)
            got = got / np.linalg.norm(got, axis=1, keepdims=True)
            want = got if want is None else want
            seconds[name].append(taken)
            rate, cosines = len(texts) / seconds[name][-1], (got * want[: len(got)]).sum(1)
            line = f"{name:24}{rate:7.1f} texts/s, cosine {cosines.mean():.5f}"
            print(f"{line}, lowest {cosines.min():.5f}", flush=True)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    ours = medians.pop("Qiln")
    print(f"Qiln is {min(medians.values()) / ours:.2f}x {min(medians, key=medians.get)}")


def memory(args):
    """The texts are short, since it is their number that is in question."""
    texts = [" ".join(text.split()[:2]) for text in mixed_texts(1000)]
    with LLM(MODEL, threads=args.threads) as llm:
        for count in (10_000, 100_000):
            vectors = llm.embed(texts * (count // len(texts)))
            beside = (psutil.Process().memory_info().rss - vectors.nbytes) / 2**20
            print(f"{count} texts: {beside:.0f} MiB besides the result", flush=True)
            del vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=("speed", "memory"))
    parser.add_argument("--folder", type=Path, default=Path("build/embeddings"))
    parser.add_argument("--llama", type=Path, help="a llama.cpp checkout, built in build/")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()
    {"speed": speed, "memory": memory}[args.measure](args)


if __name__ == "__main__":
    main()
