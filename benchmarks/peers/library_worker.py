"""Converts, loads and times one Python peer. It runs in the peers' environment, without Qiln.

Usage: library_worker.py LIBRARY-FORMAT CHECKPOINT FOLDER THREADS (convert | serve | start PROMPT)
"""

import json
import os
import random
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"


class Peer:
    """`generate` makes exactly `steps` greedy tokens, and calls `on_step` after each."""

    def __init__(self, format: str, checkpoint: Path, folder: Path, threads: int):
        self.format, self.checkpoint, self.folder, self.threads = (
            format,
            checkpoint,
            folder,
            threads,
        )

    def size(self) -> int:
        large = [f for f in self.folder.iterdir() if f.suffix in (".bin", ".data")]
        return sum(file.stat().st_size for file in large if "token" not in file.name)

    def rate(self, prompt: int, new: int, sequences: int) -> float:
        dice = random.Random()
        prompts = [[dice.randrange(100, 40000) for _ in range(prompt)] for _ in range(sequences)]
        moments = [time.perf_counter()]
        self.generate(prompts, new + 1, lambda: moments.append(time.perf_counter()))
        if not new:
            return prompt / (moments[1] - moments[0])
        assert len(moments) == new + 2, len(moments)
        return sequences * new / (moments[-1] - moments[1])

    def save_logits(self, ids: list[int], file: str) -> None:
        import numpy as np

        np.save(file, np.asarray(self.logits(ids), np.float32))


class Genai(Peer):
    def convert(self, out: Path) -> None:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        paths = ["-i", self.checkpoint, "-o", out, "-c", out / "cache"]
        extra = ["accuracy_level=4", "prune_lm_head=true", "hf_token=false"]
        subprocess.run([*builder, *paths, "-p", self.format, "--extra_options", *extra], check=True)

    def load(self) -> None:
        import onnxruntime_genai

        self.library = onnxruntime_genai
        config = self.library.Config(str(self.folder))
        session = {"session_options": {"intra_op_num_threads": self.threads}}
        config.overlay(json.dumps({"model": {"decoder": session}}))
        self.model = self.library.Model(config)

    def _generator(self, sequences: int, length: int):
        settings = self.library.GeneratorParams(self.model)
        settings.set_search_options(batch_size=sequences, max_length=length, min_length=length)
        return self.library.Generator(self.model, settings)

    def generate(self, prompts, steps, on_step) -> None:
        import numpy as np

        generator = self._generator(len(prompts), len(prompts[0]) + steps)
        generator.append_tokens(np.array(prompts, np.int32))
        for _ in range(steps):
            generator.generate_next_token()
            on_step()

    def logits(self, ids):
        import numpy as np

        generator, rows = self._generator(1, len(ids) + 1), []
        for token in ids:
            generator.append_tokens(np.array([[token]], np.int32))
            rows.append(np.array(generator.get_output("logits")).reshape(-1))
        return rows


class CTranslate2(Peer):
    def convert(self, out: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(self.checkpoint)).convert(str(out), quantization=self.format)

    def load(self) -> None:
        # Without this, importing CTranslate2 imports both, for converters that we are done with.
        sys.modules["torch"] = sys.modules["transformers"] = None
        import ctranslate2

        self.model = ctranslate2.Generator(str(self.folder), intra_threads=self.threads)
        self.words = json.loads((self.folder / "vocabulary.json").read_text(encoding="utf-8"))

    def generate(self, prompts, steps, on_step) -> None:
        def on_token(step) -> None:
            if step.batch_id == len(prompts) - 1:
                on_step()

        self.model.generate_batch(
            [[self.words[token] for token in prompt] for prompt in prompts],
            max_length=steps,
            min_length=steps,
            include_prompt_in_result=False,
            callback=on_token,
        )

    def logits(self, ids):
        import numpy as np

        return np.array(self.model.forward_batch([ids]))[0]


class OpenVino(Peer):
    def __init__(self, *arguments):
        # It reports from the moment that it is imported, in the converter too, if it has this.
        if find_spec("openvino_telemetry"):
            raise SystemExit(f"first run: {sys.executable} -m pip uninstall openvino-telemetry")
        super().__init__(*arguments)

    def convert(self, out: Path) -> None:
        command = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino"]
        options = ["--task", "text-generation-with-past", "--weight-format", self.format]
        subprocess.run([*command, "-m", self.checkpoint, *options, out], check=True)

    def load(self) -> None:
        import openvino
        import openvino_genai

        self.openvino, self.library = openvino, openvino_genai
        scheduler = self.library.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 2048
        self.model = self.library.ContinuousBatchingPipeline(
            str(self.folder), scheduler, "CPU", {"INFERENCE_NUM_THREADS": self.threads}
        )

    def generate(self, prompts, steps, on_step) -> None:
        import numpy as np

        settings = self.library.GenerationConfig(max_new_tokens=steps, ignore_eos=True)
        tensors = [self.openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        handles = [self.model.add_request(i, ids, settings) for i, ids in enumerate(tensors)]
        while self.model.has_non_finished_requests():
            self.model.step()
            on_step()
        handles.clear()

    def logits(self, ids):
        import numpy as np

        model = self.openvino.compile_model(self.folder / "openvino_model.xml", "CPU")
        inputs = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return model.create_infer_request().infer(inputs)["logits"][0]


class Transformers(Peer):
    def convert(self, out: Path) -> None:
        out.mkdir()

    def load(self) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self.torch = torch
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(False)
        self.model = AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=self.format)

    def size(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    def generate(self, prompts, steps, on_step) -> None:
        ids, cache = self.torch.tensor(prompts), None
        for _ in range(steps):
            output = self.model(ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.past_key_values
            on_step()

    def logits(self, ids):
        return self.model(self.torch.tensor([ids])).logits[0].float()


def main(key: str, checkpoint: str, folder: str, threads: str, action: str, prompt: str = ""):
    library, format = key.split("-")
    kinds = {kind.__name__.lower(): kind for kind in Peer.__subclasses__()}
    peer = kinds[library](format, Path(checkpoint), Path(folder), int(threads))
    if action == "convert":
        partial = Path(f"{folder}.{os.getpid()}")
        peer.convert(partial)
        partial.rename(folder)
        return
    peer.load()
    if action == "start":
        from tokenizers import Tokenizer

        ids = Tokenizer.from_file(f"{checkpoint}/tokenizer.json").encode(prompt).ids
        peer.generate([ids], 1, print)
        return
    peer.rate(64, 2, 1)  # warms it up
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print("reply", json.dumps(getattr(peer, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
