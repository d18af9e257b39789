"""What adapters cost: a batch on eight of them, LoRA or DoRA; loading one; holding two hundred."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from safetensors.numpy import save_file

from qiln import LLM, Sampling
from qiln.adapters.reader import AdapterTensors, read_adapter
from qiln.checkpoint.weights import numpy_type

RANK, BATCH = 16, 8
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
CONFIG = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": TARGETS}


def random_tensors(sites, seed, dtype):
    rng, tensors = np.random.default_rng(seed), {}
    for site in sites:
        if site.module.rpartition(".")[2] in TARGETS:
            for factor, shape in (("A", (RANK, site.inputs)), ("B", (site.module_outputs, RANK))):
                values = (rng.random(shape, np.float32) - 0.5) / 32
                tensors[f"base_model.model.{site.module}.lora_{factor}.weight"] = values.astype(
                    dtype
                )
    return tensors


def with_magnitudes(tensors):
    """The same factors as DoRA. The speed does not depend on the magnitudes' values."""
    lengths = {
        name.replace("lora_B.weight", "lora_magnitude_vector"): np.ones(len(values), np.float32)
        for name, values in tensors.items()
        if "lora_B" in name
    }
    return AdapterTensors({**CONFIG, "use_dora": True}, {**tensors, **lengths})


def save(folder, tensors):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def milliseconds(call, *arguments):
    began = perf_counter()
    call(*arguments)
    return 1e3 * (perf_counter() - began)


def decode_rate(llm, adapters, tokens):
    prompts = [[100 + row, 150, 200, 250] for row in range(BATCH)]
    results = llm.generate(prompts, Sampling(max_tokens=tokens, ignore_eos=True), adapters)
    return sum(result.timings.decode_rate for result in results)


def compare(label, target, first, second, rounds):
    """The two are taken in turn, so that a change in the machine's speed reaches both."""
    pairs = [(first(), second()) for _ in range(rounds + 1)][1:]
    one, other = map(median, zip(*pairs, strict=True))
    ratio = median(a / b for a, b in pairs)
    print(f"{label}: {one:.0f} against {other:.0f} tokens/s = {ratio:.1%} (target: {target})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--loaded", type=int, default=200)
    parser.add_argument("--weights", help="default: the cpu target's")
    args = parser.parse_args()
    options = {"weights": args.weights, "threads": args.threads, "prefix_cache": False}
    names, dtype = [f"active{n}" for n in range(BATCH)], numpy_type(args.dtype)

    with (
        LLM(args.model, **options) as llm,
        LLM(args.model, **options) as crowded,
        tempfile.TemporaryDirectory() as scratch,
    ):
        sites = llm.info.sites
        folders = {
            name: save(Path(scratch) / name, random_tensors(sites, seed, dtype))
            for seed, name in enumerate(names)
        }
        print(f"{args.model}, {llm.options.weights}, {args.threads} threads")
        print(f"rank-{RANK} q/k/v/o, {args.dtype}")
        loading = median(milliseconds(llm.load_adapter, *item) for item in folders.items())
        reading = median(
            milliseconds(read_adapter, folder, llm.info) for folder in folders.values()
        )
        print(f"Loading one: {loading:.0f} ms, of which reading {reading:.0f} (target: under 100)")

        def rate_of(engine, adapters):
            return lambda: decode_rate(engine, adapters, args.tokens)

        label = f"{BATCH} requests on {BATCH} adapters, against the base model"
        compare(label, "85%", rate_of(llm, names), rate_of(llm, None), args.rounds)

        doras = {
            f"dora{seed}": with_magnitudes(random_tensors(sites, seed, dtype))
            for seed in range(BATCH)
        }
        loading = median(milliseconds(llm.load_adapter, *item) for item in doras.items())
        print(f"Loading one DoRA adapter, with its norms: {loading:.0f} ms")
        label = f"{BATCH} requests on {BATCH} DoRA adapters, against the base model"
        compare(label, "80%", rate_of(llm, list(doras)), rate_of(llm, None), args.rounds)
        for name in doras:
            llm.unload_adapter(name)

        idle = random_tensors(sites, BATCH, dtype)
        for n in range(args.loaded - BATCH):
            crowded.load_adapter(f"idle{n}", AdapterTensors({**CONFIG, "lora_alpha": n + 1}, idle))
        for name, folder in folders.items():
            crowded.load_adapter(name, folder)
        label = f"The same batch with {args.loaded} loaded, against {BATCH} loaded"
        compare(label, "100%", rate_of(crowded, names), rate_of(llm, names), args.rounds)


if __name__ == "__main__":
    main()
