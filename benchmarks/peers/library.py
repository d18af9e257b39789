"""A peer that is a Python library. It lives in its own environment, behind library_worker.py."""

import json
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.peers.ours import mean_kl
from benchmarks.peers.work import START_PROMPT, Passages, Workload, run

WORKER = Path(__file__).with_name("library_worker.py")
LIBRARIES = {
    "genai-int4": "onnxruntime-genai int4",
    "genai-int8": "onnxruntime-genai int8",
    "ctranslate2-int8": "CTranslate2 int8",
    "openvino-int8": "OpenVINO GenAI int8",
    "transformers-float32": "transformers float32",
    "transformers-bfloat16": "transformers bfloat16",
}


class Library:
    def __init__(self, python: Path, key: str, checkpoint: Path, stem: Path, threads: int):
        self.name = LIBRARIES[key]
        self._folder = Path(f"{stem}-{key}")
        self._command = [python, WORKER, key, checkpoint, self._folder, str(threads)]
        if not self._folder.exists():
            run(*self._command, "convert")
        self._worker = subprocess.Popen(
            [*self._command, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._size = self._ask("size")

    def _ask(self, method: str, *arguments: object):
        print(json.dumps([method, arguments]), file=self._worker.stdin, flush=True)
        for line in self._worker.stdout:
            if line.startswith("reply "):
                return json.loads(line.removeprefix("reply "))
        raise SystemExit(f"{self.name} failed")

    def size(self) -> int:
        return self._size

    def rate(self, work: Workload) -> float:
        return self._ask("rate", work.prompt, work.new, work.sequences)

    def kl(self, passages: Passages) -> float:
        file = Path(f"{self._folder}.npy")
        rows = []
        for ids in passages.windows:
            self._ask("save_logits", ids, str(file))
            rows.append(Passages.scored(np.load(file)))
        return mean_kl(passages, np.concatenate(rows))

    def start_command(self) -> list[str | Path]:
        return [*self._command, "start", START_PROMPT]

    def close(self) -> None:
        self._worker.communicate()
