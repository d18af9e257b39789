"""Whisper's speed, word errors and peak memory, beside faster-whisper, whisper.cpp and OpenVINO.

python -m benchmarks.speech base small [--minutes 10] [--rounds 3] [--converted FOLDER
    --peers-python PYTHON --whisper-cli PROGRAM] [--float32]

FOLDER has, for each model, `ct2/`, `openvino/` and `ggml-q8_0.bin`; a peer whose model is missing
is left out. PYTHON has faster-whisper and openvino-genai, without openvino-telemetry.

All get the same 16 kHz WAV file, the same threads and the language. All decode greedily, with
timestamps, and without the previous window's text. Loading the model is not timed. Each round has
new speech, so that no cache can help, and the error rate is that of all rounds together.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np

from benchmarks.charts import bars
from benchmarks.worker import Worker, run_program

THREADS = len(os.sched_getaffinity(0))
TEMPERATURES = [0.0, 0.2, 0.4, 0.6, 0.8, 1.0]


def qiln_worker(model: str, fallback: bool, **options):
    from qiln import LLM

    llm, temperature = LLM(model, threads=THREADS, **options), None if fallback else 0
    return lambda path: llm.transcribe(path, language="en", temperature=temperature)[0].text


def faster_whisper_worker(model: str, fallback: bool, batched: bool = False):
    """Its batched pipeline cuts at pauses too, with a voice detector, and has no fallback."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    loaded = WhisperModel(model, "cpu", compute_type="int8", cpu_threads=THREADS)
    pipeline = BatchedInferencePipeline(loaded) if batched else loaded
    settings = {"language": "en", "beam_size": 1, "best_of": 1, "without_timestamps": False}
    settings |= {
        "condition_on_previous_text": False,
        "temperature": TEMPERATURES[: 1 + 5 * fallback],
    }
    return lambda path: "".join(each.text for each in pipeline.transcribe(path, **settings)[0])


def openvino_worker(model: str, fallback: bool):
    """It has no fallback."""
    import openvino_genai

    pipeline = openvino_genai.WhisperPipeline(model, "CPU", INFERENCE_NUM_THREADS=THREADS)

    def transcribe(path: str) -> str:
        settings = {"language": "<|en|>", "task": "transcribe", "return_timestamps": True}
        return pipeline.generate(_samples(path), **settings).texts[0]

    return transcribe


def transformers_worker(model: str):
    """For benchmarks.recognisers: one window, in float32."""
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])
    loaded = kind.from_pretrained(model, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(model)

    @torch.inference_mode()
    def transcribe(path: str) -> str:
        inputs = processor(_samples(path), sampling_rate=16000, return_tensors="pt")
        if kind.__name__.endswith("CTC"):
            return processor.batch_decode(loaded(**inputs).logits.argmax(-1))[0]
        return processor.batch_decode(loaded.generate(**inputs).sequences)[0]

    return transcribe


def _samples(path: str) -> np.ndarray:
    with wave.open(path) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15)


class WhisperCpp:
    """Its program loads the model each time, and says how long that took."""

    def __init__(self, program: Path, model: Path, fallback: bool) -> None:
        self._command = [program, "-m", model, "-t", str(THREADS), "-l", "en", "-bs", "1"]
        self._command += ["-bo", "1", "-mc", "0", *([] if fallback else ["-nf"])]

    def __call__(self, path: Path) -> tuple[float, str, int]:
        _, log, peak = run_program(*self._command, "-f", path)
        total, load = (
            float(re.search(rf"{n} time =\s*([\d.]+)", log)[1]) for n in ("total", "load")
        )
        text = " ".join(re.findall(r"^\[[\d:.]+ --> [\d:.]+\](.*)$", log, re.MULTILINE))
        # It also writes what is not speech, as in [BLANK_AUDIO].
        return (total - load) / 1000, re.sub(r"\[.*?\]", "", text), peak

    def close(self) -> None:
        pass


def engines_for(size: str, args: argparse.Namespace) -> dict[str, Worker | WhisperCpp]:
    shared = {"fallback": args.fallback}
    ours = {"model": f"openai/whisper-{size}", "converts": True, **shared}
    engines = {} if args.only_peers else {"Qiln": Worker(sys.executable, qiln_worker, **ours)}
    if args.float32:
        exact = {"weights": "exact", "kv": "float32"}
        engines["Qiln float32"] = Worker(sys.executable, qiln_worker, **ours, **exact)
    ct2, openvino, ggml = (args.converted / size / n for n in ("ct2", "openvino", "ggml-q8_0.bin"))
    if (python := args.peers_python) and ct2.exists():
        for name, batched in (("faster-whisper int8", False), ("the same, batched", True)):
            engines[name] = Worker(
                python, faster_whisper_worker, model=str(ct2), batched=batched, **shared
            )
    if python and openvino.exists():
        engines["OpenVINO int8"] = Worker(python, openvino_worker, model=str(openvino), **shared)
    if args.whisper_cli and ggml.exists():
        engines["whisper.cpp q8_0"] = WhisperCpp(args.whisper_cli, ggml, args.fallback)
    return engines


def compare(title: str, engines: dict, recordings: list[tuple[Path, str]]) -> dict[str, float]:
    """Prints a table, and returns each engine's median seconds."""
    from benchmarks.spoken import word_error_rate

    found = {name: [] for name in engines}
    for path, _ in recordings:
        for name, engine in engines.items():
            found[name].append(engine(path))
    first = next(iter(engines))
    print(f"\n| {title} | seconds | against {first} | word errors | peak MB |\n{'| --- ' * 5}|")
    for name, rounds in found.items():
        seconds, texts, peaks = zip(*rounds, strict=True)
        ratio = statistics.median(a / b[0] for a, b in zip(seconds, found[first], strict=True))
        errors = word_error_rate(" ".join(said for _, said in recordings), " ".join(texts))
        cells = f"{statistics.median(seconds):.2f} | {ratio:.2f} | {errors:.1%}"
        print(f"| {name} | {cells} | {max(peaks) / 1e6:.0f} |", flush=True)
    return {name: statistics.median(row[0] for row in rounds) for name, rounds in found.items()}


def main() -> None:
    from benchmarks.spoken import RATE, say, talk, write_wav

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("models", nargs="+", metavar="SIZE", help="of openai/whisper-SIZE")
    add("--clip", type=float, default=20, metavar="SECONDS", help="at most; 0 leaves it out")
    add("--minutes", type=float, default=10, help="0 leaves the long recording out")
    add("--rounds", type=int, default=3, help="of the clip")
    add("--long-rounds", type=int, default=1)
    add("--fallback", action="store_true", help="for those that have it")
    add("--float32", action="store_true", help="also Qiln with exact weights, for its error rate")
    add("--only-peers", action="store_true")
    add("--converted", type=Path, default=Path(), metavar="FOLDER")
    add("--peers-python", metavar="PYTHON")
    add("--whisper-cli", type=Path, metavar="PROGRAM")
    add("--chart", type=Path, help="write an SVG here")
    args, panels = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        write_wav(warm_up := Path(folder, "warm.wav"), say("The first one is not timed."))
        work = []
        for seconds, rounds in ((args.clip, args.rounds), (args.minutes * 60, args.long_rounds)):
            recordings, lengths = [], []
            for seed in range(rounds if seconds else 0):
                samples, said = talk(seconds, seed)
                write_wav(path := Path(folder, f"{seconds}-{seed}.wav"), samples)
                recordings.append((path, said))
                lengths.append(len(samples) / RATE)
            work += [(f"{statistics.mean(lengths):.0f} s", recordings)] if recordings else []
        for size in args.models:
            engines = engines_for(size, args)
            for engine in engines.values():
                if isinstance(engine, Worker):
                    engine(warm_up)
            for length, recordings in work:
                title = f"whisper-{size}, {length}"
                panels[title] = compare(title, engines, recordings)
            for engine in engines.values():
                engine.close()
    if args.chart:
        args.chart.write_text(bars(panels, "Seconds to transcribe a recording. Less is better."))


if __name__ == "__main__":
    main()
