"""Time to the first token on a fresh picture, and peak memory, beside llama.cpp and OpenVINO.

python -m benchmarks.pictures {smolvlm,qwen3.5-0.8b} --folder PLACE [--llama-cpp SOURCE]
    [--openvino PYTHON]

SOURCE has `llama-mtmd-cli` built in build/. PYTHON has optimum-intel, without openvino-telemetry.
Qwen's weights are random. Converted files are kept in PLACE for the next run.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.charts import bars
from benchmarks.worker import Worker, run_program

QUESTION = "What is in this picture?"
SIZE = 640, 480
MOST_PIXELS = 2048**2  # so that Qiln reads as many tokens as the peers do
_QWEN_TOKENS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
_QWEN_TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else "
    "'<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
# Both models have SmolLM's tokenizer, which the converter does not know once it is saved again.
_CONVERT = """
import runpy, sys
source = sys.argv.pop(1)
sys.path[:0] = [source, f"{source}/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "smollm"
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
"""


def checkpoint(name: str, place: Path) -> Path:
    if name == "smolvlm":
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.txt", "model.safetensors"]
        return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=wanted))
    if not (place / "checkpoint/config.json").exists():
        _write_qwen(place / "checkpoint")
    return place / "checkpoint"


def _write_qwen(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

    from benchmarks.families import SHAPES
    from benchmarks.random_weights import write_random_checkpoint

    tokenizer = PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(list(_QWEN_TOKENS), special_tokens=True)
    tokenizer.chat_template = _QWEN_TEMPLATE
    tokenizer.save_pretrained(folder)
    pixels = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    pixels |= {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels |= {"image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    roles = "vision_start", "image", "vision_end", "video"
    ids = tokenizer.convert_tokens_to_ids(list(_QWEN_TOKENS))
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]}
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=SHAPES["qwen3.5-0.8b"] | {"rope_parameters": rope},
        vision_config=_QWEN_TOWER | {"out_hidden_size": 1024},
        tie_word_embeddings=True,
        **{f"{role}_token_id": id_ for role, id_ in zip(roles, ids, strict=True)},
    )
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    shapes = {name: tuple(values.shape) for name, values in model.state_dict().items()}
    del shapes["lm_head.weight"]
    described = config.to_dict() | {"architectures": [type(model).__name__]}
    write_random_checkpoint(folder, described, shapes)


def fresh_picture(path: Path, seed: int) -> Path:
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(coarse).resize(SIZE, Image.Resampling.BICUBIC).save(path)
    return path


def message(picture: object) -> list[dict]:
    content = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": content}]


def qiln_worker(model: str, place: str):
    from qiln import LLM, Sampling

    # Random weights magnify any rounding, so the default would leave them unrounded.
    weights = None if Path(place).name == "smolvlm" else "q8"
    llm = LLM(model, weights=weights, max_image_pixels=MOST_PIXELS)
    return lambda path: llm.chat(message(path), Sampling(max_tokens=1)).prompt_tokens


def openvino_worker(model: str, place: str):
    """With 8-bit weights, which is its converter's own choice for larger models."""
    from optimum.intel import OVModelForVisualCausalLM
    from transformers import AutoProcessor, AutoTokenizer

    if not (converted := Path(place, "openvino")).exists():
        loaded = OVModelForVisualCausalLM.from_pretrained(model, export=True, load_in_8bit=True)
        loaded.save_pretrained(converted)
    loaded = OVModelForVisualCausalLM.from_pretrained(converted)
    if loaded.config.model_type == "idefics3":
        processor = AutoProcessor.from_pretrained(model)

        def inputs(picture: Image.Image) -> dict:
            text = processor.apply_chat_template(message(picture), add_generation_prompt=True)
            return processor(text=text, images=[picture], return_tensors="pt")
    else:  # Qwen's whole processor needs torchvision
        from transformers import Qwen2VLImageProcessorPil

        tokenizer = AutoTokenizer.from_pretrained(model)
        processor = Qwen2VLImageProcessorPil.from_pretrained(model)

        def inputs(picture: Image.Image) -> dict:
            pixels, pad = processor([picture], return_tensors="pt"), _QWEN_TOKENS[1]
            text = tokenizer.apply_chat_template(message(picture), tokenize=False)
            text = text.replace(pad, pad * (len(pixels["pixel_values"]) // 4))
            tokens = tokenizer(text, return_tensors="pt")
            kinds = (tokens["input_ids"] == loaded.config.image_token_id).int()
            return {**tokens, **pixels, "mm_token_type_ids": kinds}

    def answer(path: str) -> int:
        given = inputs(Image.open(path))
        loaded.generate(**given, max_new_tokens=1, do_sample=False)
        return given["input_ids"].shape[1]

    return answer


class LlamaCpp:
    """Its tool loads the model each time. A run that stops at a missing picture times just that."""

    def __init__(self, source: Path, model: Path, place: Path) -> None:
        text, tower = place / "model-Q8_0.gguf", place / "mmproj-Q8_0.gguf"
        convert = [sys.executable, "-c", _CONVERT, source, model, "--outtype", "q8_0"]
        no_head = ["--no-mtp"] if "qwen" in (model / "config.json").read_text() else []
        for file, flags in ((text, no_head), (tower, ["--mmproj"])):
            if not file.exists():
                subprocess.run(
                    [*convert, *flags, "--outfile", file], check=True, capture_output=True
                )
        threads = str(len(os.sched_getaffinity(0)))
        self._command = [source / "build/bin/llama-mtmd-cli", "-m", text, "--mmproj", tower]
        self._command += ["-t", threads, "-c", "4096", "-n", "1", "--no-warmup", "-v"]

    def __call__(self, picture: Path) -> list[float]:
        missing = picture.with_name("missing.png")
        asking = [*self._command, "-p", QUESTION, "--image"]
        seconds, log, peak = run_program(*asking, picture)
        tokens = int(re.search(r"prompt eval time.*/\s*(\d+) tokens", log)[1])
        return [seconds - run_program(*asking, missing)[0], tokens, peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", choices=["smolvlm", "qwen3.5-0.8b"])
    add("--folder", type=Path, required=True)
    add("--llama-cpp", type=Path, metavar="SOURCE")
    add("--openvino", metavar="PYTHON")
    add("--rounds", type=int, default=3)
    add("--chart", type=Path, help="write an SVG here")
    args = parser.parse_args()
    place = args.folder / args.model
    place.mkdir(parents=True, exist_ok=True)
    model = checkpoint(args.model, place)
    shared = {"model": model, "place": place, "converts": True}
    engines = {"Qiln": Worker(sys.executable, qiln_worker, **shared)}
    if args.openvino:
        engines["OpenVINO int8"] = Worker(args.openvino, openvino_worker, **shared)
    for engine in engines.values():  # a first picture pays for opening the tower
        engine(fresh_picture(place / "picture.png", 0))
    if args.llama_cpp:
        engines["llama.cpp Q8_0"] = LlamaCpp(args.llama_cpp, model, place)
    found = {name: [] for name in engines}
    for seed in range(1, args.rounds + 1):
        for name, engine in engines.items():
            found[name].append(engine(fresh_picture(place / "picture.png", seed)))
    print(f"| {args.model} | prompt tokens | seconds | against Qiln | peak MB |\n{'| --- ' * 5}|")
    medians, most = {}, {}
    for name, rounds in found.items():
        seconds, tokens, peaks = zip(*rounds, strict=True)
        ratio = statistics.median(a / b[0] for a, b in zip(seconds, found["Qiln"], strict=True))
        medians[name], most[name] = statistics.median(seconds), max(peaks) / 1e6
        print(f"| {name} | {tokens[0]} | {medians[name]:.1f} | {ratio:.2f} | {most[name]:.0f} |")
    if args.chart:
        panels = {"seconds to the first token": medians, "peak MB": most}
        args.chart.write_text(bars(panels, f"{args.model}, one picture. Less is better."))


if __name__ == "__main__":
    main()
