"""Measures Qiln and its peers in turn, and prints their figures and the ratios.

    python -m benchmarks.peers --llama-cpp FOLDER --work FOLDER [--peer-python PYTHON]

docs/performance.md says how to set the peers up. Run it on an otherwise idle machine.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.peers import report
from benchmarks.peers.ik import IkLlamaCpp
from benchmarks.peers.library import LIBRARIES, Library
from benchmarks.peers.llama import LlamaCpp
from benchmarks.peers.ours import Qiln
from benchmarks.peers.work import WORKLOADS, Engine, Passages, run
from qiln.checkpoint.hub import Hub, locate
from qiln.measure.quality import builtin_text

CHECKPOINT_FILES = ["*.json", "model*.safetensors"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--llama-cpp", type=Path, required=True, help="its source, with a native build in build/")
    add("--ik-llama-cpp", type=Path, help="likewise")
    add("--work", type=Path, required=True, help="where to keep the peers' converted models")
    add("--peer-python", type=Path, help="a Python that has the peers that are libraries")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--weights", nargs="+", default=["q6", "q8", "q4"])
    add("--gguf", nargs="+", default=["Q8_0", "Q4_0"], help="Q4_K_M+i: with an imatrix")
    add("--ik-gguf", nargs="+", default=["Q8_0", "Q6_0", "Q4_0"], help="likewise")
    add("--libraries", nargs="*", choices=LIBRARIES, default=list(LIBRARIES))
    add(
        "--measure",
        nargs="*",
        choices=[*WORKLOADS, "start", "kl"],
        default=[*WORKLOADS, "start", "kl"],
    )
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=2)
    add("--chart", type=Path, help="write an SVG here")
    add("--size-chart", type=Path, help="write an SVG of size against KL here")
    return parser.parse_args()


def open_engines(args: argparse.Namespace, opened: ExitStack) -> list[Engine]:
    checkpoint = locate(args.model, CHECKPOINT_FILES, Hub())
    stem = args.work / Path(args.model).name
    engines: list[Engine] = [Qiln(args.model, weights, args.threads) for weights in args.weights]
    engines += [LlamaCpp(args.llama_cpp, checkpoint, stem, f, args.threads) for f in args.gguf]
    for format in args.ik_gguf if args.ik_llama_cpp else ():
        engines.append(IkLlamaCpp(args.ik_llama_cpp, checkpoint, stem, format, args.threads))
    for key in args.libraries if args.peer_python else ():
        engines.append(Library(args.peer_python, key, checkpoint, stem, args.threads))
    return [opened.enter_context(closing(engine)) for engine in engines]


def passages_for(args: argparse.Namespace, engines: list[Engine]) -> Passages:
    llama = next(engine for engine in engines if isinstance(engine, LlamaCpp))
    windows = llama.tokenize_reference(builtin_text())
    with closing(Qiln(args.model, "exact", args.threads, kv="float32")) as exact:
        return Passages(windows, exact.logits(windows))


def takes_part(engine: Engine, key: str) -> bool:
    """Leaves out slow measurements of engines that are far behind in them."""
    if key == "deep":
        near = report.OURS, report.Q8, report.IK_Q8, report.Q4, "onnxruntime-genai int4"
        return engine.name.startswith(near)
    if key == "start" and isinstance(engine, IkLlamaCpp):
        return False  # only its measuring tools are needed
    return key in ("prefill", "start") or not engine.name.startswith("transformers")


def measure(engine: Engine, key: str) -> float:
    time.sleep(0.3)  # the last engine's threads stop spinning
    if key != "start":
        return engine.rate(WORKLOADS[key])
    seconds = []
    for _ in range(2):  # the first run brings its files into memory
        started = time.perf_counter()
        run(*engine.start_command())
        seconds.append(time.perf_counter() - started)
    return seconds[-1]


def main() -> None:
    args = parse()
    args.work.mkdir(parents=True, exist_ok=True)
    shares = []
    with ExitStack() as opened:
        engines = open_engines(args, opened)
        results = {engine.name: defaultdict(list, size=[engine.size()]) for engine in engines}
        for turn in range(args.rounds):
            for key in (key for key in args.measure if key != "kl"):
                for engine in (e for e in engines if takes_part(e, key)):
                    figure = measure(engine, key)
                    results[engine.name][key].append(figure)
                    print(f"round {turn + 1}, {key}, {engine.name}: {figure:.2f}", file=sys.stderr)
                    if key == "decode" and engine.name == report.OURS:
                        shares.append(engine.bandwidth())
        if "kl" in args.measure:
            passages = passages_for(args, engines)
            for engine in engines:
                results[engine.name]["kl"].append(engine.kl(passages))
    (args.work / f"{Path(args.model).name}.json").write_text(json.dumps(results, indent=1))
    print(report.figures(results), report.ratios(results), sep="\n\n", end="\n\n")
    for read, share in shares:
        print(
            f"the fastest read: {read / 1e9:.1f} GB/s; {report.OURS} decodes at {share:.0%} of that"
        )
    name = Path(args.model).name
    if args.chart:
        caption = f"{name}, {args.threads} threads. KL is from float32."
        args.chart.write_text(report.chart(results, caption))
    if args.size_chart:
        args.size_chart.write_text(report.size_chart(results, f"{name}. KL is from float32."))


if __name__ == "__main__":
    main()
