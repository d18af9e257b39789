"""Exports, compiles and runs a random model of Llama 2 7B's shape, with times and peak memory.

python -m benchmarks.large_model [--layers N] [--folder PLACE]

The whole model takes about 33 GB of disk, in a temporary folder that is removed afterwards.
"""

import argparse
import math
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import qiln
from benchmarks.random_weights import write_random_checkpoint

WIDTH, MLP_WIDTH, HEADS, VOCAB = 4096, 11008, 32, 32000
PROMPT_TOKENS, NEW_TOKENS = 64, 16
MEMORY_LIMIT = 4e9
DISK_BYTES_PER_WEIGHT = 2 + 2 + 1  # the checkpoint, the export, the package


def tensor_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer = {
        "input_layernorm": (WIDTH,),
        **{f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"},
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (MLP_WIDTH, WIDTH),
        "mlp.up_proj": (MLP_WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, MLP_WIDTH),
    }
    modules = {
        "model.embed_tokens": (VOCAB, WIDTH),
        **{f"model.layers.{n}.{name}": layer[name] for n in range(layers) for name in layer},
        "model.norm": (WIDTH,),
        "lm_head": (VOCAB, WIDTH),
    }
    return {f"{module}.weight": shape for module, shape in modules.items()}


def write_checkpoint(work: Path, layers: int) -> None:
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_attention_heads": HEADS,
        "num_hidden_layers": layers,
    }
    write_random_checkpoint(work / "checkpoint", config, tensor_shapes(layers))


def export(work: Path) -> None:
    qiln.export(work / "checkpoint", work / "export")


def compile_package(work: Path, weights: str) -> None:
    qiln.compile(work / "export", work / "package", weights=weights)


def generate(work: Path) -> None:
    sampling = qiln.Sampling(max_tokens=NEW_TOKENS, ignore_eos=True)
    with qiln.LLM(work / "package") as llm:
        (result,) = llm.generate([list(range(PROMPT_TOKENS))], sampling)
    if len(result.token_ids) != NEW_TOKENS:
        raise SystemExit(f"{len(result.token_ids)} tokens were generated, not {NEW_TOKENS}")
    first, rate = result.timings.first_token, result.timings.decode_rate
    print(f"  {PROMPT_TOKENS} tokens in: first token after {first:.1f} s, then {rate:.1f} tokens/s")


def measure(label: str, stage: Callable[..., None], *arguments: object) -> int:
    """Runs a stage in a fresh process, and returns the peak of its memory that maps no file."""
    start, peak = time.perf_counter(), 0
    job = multiprocessing.get_context("spawn").Process(target=stage, args=arguments)
    job.start()
    watched = psutil.Process(job.pid)
    while job.is_alive():
        memory = watched.memory_info()
        peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        job.join(0.01)
    if job.exitcode:
        raise SystemExit(f"{label} failed")
    print(f"{label:<18}{time.perf_counter() - start:7.1f} s {peak / 1e9:6.2f} GB", flush=True)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="fewer make a quick trial")
    parser.add_argument("--weights", default="mxfp6")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on a disk, not in RAM")
    args = parser.parse_args()
    parameters = sum(map(math.prod, tensor_shapes(args.layers).values()))
    needed = parameters * DISK_BYTES_PER_WEIGHT
    if shutil.disk_usage(args.folder).free < needed:
        raise SystemExit(f"{needed / 1e9:.0f} GB must be free in {args.folder}; see --folder")

    print(f"{parameters / 1e9:.2f} billion bfloat16 weights, compiled to {args.weights}")
    print(f"{'':<18}{'time':>9} peak memory beyond mapped files", flush=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        work = Path(scratch)
        os.environ["QILN_HOME"] = str(work / "cache")
        measure("(the checkpoint)", write_checkpoint, work, args.layers)
        peak = max(
            measure("export", export, work),
            measure("compile", compile_package, work, args.weights),
            measure("load and generate", generate, work),
        )
    print(
        f"the largest peak is {peak / MEMORY_LIMIT:.2f}x the limit of {MEMORY_LIMIT / 1e9:.0f} GB"
    )


if __name__ == "__main__":
    main()
