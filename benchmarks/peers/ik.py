"""ik_llama.cpp: a fork of llama.cpp that reads the same files, and has formats of its own."""

import json
import re

from benchmarks.peers.llama import LlamaCpp
from benchmarks.peers.work import Workload, run


class IkLlamaCpp(LlamaCpp):
    """Open llama.cpp first: it makes the float file and the importance matrix."""

    project = "ik_llama.cpp"

    def _settings(self, work: Workload) -> list[tuple[str, ...]]:
        """With and without repacking the weights at load, and flash attention."""
        if work.sequences > 1:
            return [(*repack, "-fa", flash) for repack in ((), ("-rtr",)) for flash in "01"]
        settings = [("-rtr", repack, "-fa", flash) for repack in "01" for flash in "01"]
        if work.new and work.prompt > 1000:
            settings.append(("-rtr", "1", "-fa", "1", "-ctk", "q8_0", "-ctv", "q8_0"))
        return settings

    def _measure(self, work: Workload, setting: tuple[str, ...]) -> float:
        common = ("-m", self.file, *self._common, *setting)
        if work.sequences > 1:
            shape = ("-npp", work.prompt, "-ntg", work.new, "-npl", work.sequences, "-c", 4096)
            text = run(self._tools / "llama-batched-bench", *common, *shape)
            row = re.findall(r"^\|(?: +[\d.]+ \|){10}", text, re.MULTILINE)[-1]
            return float(row.split("|")[8])  # S_TG
        shape = ("-p", 0, "-gp", f"{work.prompt},{work.new}") if work.new else ("-p", work.prompt)
        text = run(self._tools / "llama-bench", *common, *shape, "-n", 0, "-r", 1, "-o", "json")
        return json.loads(re.findall(r'"avg_ts": ([\d.]+)', text)[-1])
