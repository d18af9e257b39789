"""llama.cpp, through its own benchmark tools."""

import json
import re
import sys
from pathlib import Path

import numpy as np

from benchmarks.peers.work import START_PROMPT, Passages, Workload, run
from qiln.targets.cpu.compile.passages import builtin_passages

WINDOW = 512


class LlamaCpp:
    """`folder` is llama.cpp's source, with a native Release build in build/."""

    project = "llama.cpp"

    def __init__(self, folder: Path, checkpoint: Path, stem: Path, format: str, threads: int):
        """A format that ends in +i is made with an importance matrix, from Qiln's own text."""
        self.name = f"{self.project} {format}"
        self._tools, self._stem = folder / "build" / "bin", stem
        self._common = ("-t", threads)
        self._fastest: dict[Workload, tuple[str, ...]] = {}
        if not self._file("f32").exists():
            converter = folder / "convert_hf_to_gguf.py"
            partial = self._file("partial")
            run(sys.executable, converter, checkpoint, "--outtype", "f32", "--outfile", partial)
            partial.rename(self._file("f32"))
        self.file = self._file(format)
        if not self.file.exists():
            guide = ("--imatrix", self._importance()) if format.endswith("+i") else ()
            files = self._file("f32"), self._file("partial")
            run(self._tools / "llama-quantize", *guide, *files, format.removesuffix("+i"))
            self._file("partial").rename(self.file)

    def _file(self, format: str) -> Path:
        return Path(f"{self._stem}-{format.lower()}.gguf")

    def _importance(self) -> Path:
        matrix, text = Path(f"{self._stem}.imatrix"), Path(f"{self._stem}-calibration.txt")
        if not matrix.exists():
            text.write_text("".join(builtin_passages()).replace("=turn=", ""), encoding="utf-8")
            files = ("-m", self._file("f32"), "-f", text, "-o", matrix, "--output-format", "dat")
            run(self._tools / "llama-imatrix", *files, *self._common, "-c", 128, "--no-ppl")
        return matrix

    def size(self) -> int:
        return self.file.stat().st_size

    def rate(self, work: Workload) -> float:
        """The first call tries each setting, and later ones keep to the fastest."""
        if work in self._fastest:
            return self._measure(work, self._fastest[work])
        rates = {setting: self._measure(work, setting) for setting in self._settings(work)}
        self._fastest[work] = max(rates, key=rates.__getitem__)
        return max(rates.values())

    def _settings(self, work: Workload) -> list[tuple[str, ...]]:
        settings = [("-fa", "off"), ("-fa", "on")]
        if work.new and work.prompt > 1000:
            settings += [
                ("-fa", "off", "-ctk", "q8_0"),
                ("-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"),
            ]
        return settings

    def _measure(self, work: Workload, setting: tuple[str, ...]) -> float:
        common = ("-m", self.file, *self._common, *setting)
        if work.sequences > 1:
            shape = ("-npp", work.prompt, "-ntg", work.new, "-npl", work.sequences, "-c", 4096)
            text = run(
                self._tools / "llama-batched-bench", *common, *shape, "--output-format", "jsonl"
            )
            return float(re.findall(r'"speed_tg": ([\d.]+)', text)[-1])
        shape = (
            ("-p", 0, "-n", work.new, "-d", work.prompt)
            if work.new
            else ("-p", work.prompt, "-n", 0)
        )
        text = run(self._tools / "llama-bench", *common, *shape, "-r", 1, "-o", "jsonl")
        return json.loads(next(line for line in text.splitlines() if line.startswith("{")))[
            "avg_ts"
        ]

    def _perplexity(self, file: Path, *arguments: object) -> str:
        base = ("--kl-divergence-base", f"{self._stem}.logits", "-c", WINDOW)
        return run(self._tools / "llama-perplexity", "-m", file, *self._common, *base, *arguments)

    def tokenize_reference(self, text: str) -> list[list[int]]:
        """Saves llama.cpp's float32 logits for the text, and returns the windows that it used."""
        source = Path(f"{self._stem}.txt")
        source.write_text(text, encoding="utf-8")
        self._perplexity(
            self._file("f32"), "-f", source, "-ctk", "f32", "-ctv", "f32", "-fa", "off"
        )
        saved = np.memmap(f"{self._stem}.logits", np.int32, "r", offset=len("_logits_"))
        length, _, count = saved[:3]
        return saved[3 : 3 + length * count].reshape(count, length).tolist()

    def kl(self, passages: Passages) -> float:
        text = self._perplexity(self.file, "--kl-divergence")
        return float(re.findall(r"Mean\s+KLD:\s+([-\d.]+)", text)[-1])

    def start_command(self) -> list[str | Path]:
        options = ["-p", START_PROMPT, "-n", "1", "-c", "512", "-no-cnv", "--no-warmup"]
        return [
            self._tools / "llama-completion",
            "-m",
            self.file,
            *map(str, self._common),
            *options,
        ]

    def close(self) -> None:
        pass
