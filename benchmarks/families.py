"""Qwen 3.5, Gemma 4 and GLM 4.7 Flash with random weights, beside llama.cpp and ik_llama.cpp.

python -m benchmarks.families SHAPE --folder PLACE --peers LLAMA_CPP [IK_LLAMA_CPP] [--layers N]
python -m benchmarks.families SHAPE --folder PLACE --caches

LLAMA_CPP comes first, since its converter makes the GGUF file.
With fewer layers, the vocabulary is cut in proportion. Files are kept in PLACE for the next run.
"""

import argparse
import re
import statistics
import sys
from itertools import product
from pathlib import Path

import psutil

import qiln
from benchmarks.peers.work import run
from benchmarks.random_weights import write_random_checkpoint
from qiln.measure import speed

PROMPT, SHORT_PROMPT, NEW_TOKENS, SEQUENCES = 512, 16, 24, 8
WORKLOADS = f"prefill {PROMPT}", "decode", f"{SEQUENCES} sequences"
# Latent attention costs more for each position, so it is measured at two depths.
LATENT, DEPTHS = "glm-4.7-flash", (512, 4096)
DEEP_WORKLOADS = tuple(f"{phase} {depth}" for depth in DEPTHS for phase in ("prefill", "decode"))
SAME_BITS = {"q8": "Q8_0", "int8": "Q8_0", "q6": "Q6_K", "q4": "Q4_0", "int4": "Q4_0"}
SETTINGS = {"llama.cpp": ("-fa on", "-fa off"), "ik_llama.cpp": ("", "-rtr")}
# ik_llama.cpp has flash attention and `-mla 3` by default.
LATENT_SETTINGS = {"llama.cpp": ("-fa on",), "ik_llama.cpp": ("-rtr", "-rtr -ctk q8_0")}
LONG_CONTEXT, TURNS = 32768, 20

# transformers' defaults are those of Qwen3.5-35B-A3B and GLM-4.7-Flash.
SHAPES = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "gemma4-e2b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 35,
        "vocab_size": 262144,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_key_value_heads": 1,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "vocab_size": 248320,
    },
    LATENT: {
        "model_type": "glm4_moe_lite",
        "num_hidden_layers": 47,
        "vocab_size": 154880,
        "first_k_dense_replace": 1,  # the converter reads these two
        "scoring_func": "sigmoid",
    },
}


def write_checkpoint(
    folder: Path, shape: str, layers: int, draft_head: bool = False, **changes: int
) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = dict(SHAPES[shape])
    share = layers / settings["num_hidden_layers"]
    vocab = round(settings["vocab_size"] * share / 256) * 256
    settings |= {"num_hidden_layers": layers, "vocab_size": vocab, **changes}
    if shape == "gemma4-e2b":  # four layers in five have a window, and the last 20 of 35 share KV
        kinds = ["sliding_attention"] * 4 + ["full_attention"]
        settings["layer_types"] = (kinds * 7)[:layers]
        settings["num_kv_shared_layers"] = layers - 5 * max(round(3 * share), 1)
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    config = AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(values.shape) for name, values in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    if shape == LATENT:  # its converter takes the experts one by one
        for name in [name for name in shapes if ".mlp.experts." in name]:
            (count, rows, columns), (stem, _, stack) = shapes.pop(name), name.rpartition(".")
            parts = stack.split("_")[:-1]
            for expert, part in product(range(count), parts):
                shapes[f"{stem}.{expert}.{part}_proj.weight"] = rows // len(parts), columns
    if draft_head:  # Qwen's, whose layer is like the first with full attention
        layer, width = "model.layers.3.", config.hidden_size
        shapes |= {k.replace(layer, "mtp.layers.0."): v for k, v in shapes.items() if layer in k}
        shapes["mtp.fc.weight"] = width, 2 * width
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            shapes[f"mtp.{norm}.weight"] = (width,)
    described = config.to_dict() | {"architectures": [type(model).__name__]}
    write_random_checkpoint(folder, described, shapes)


def gguf_file(source: Path, checkpoint: Path, kind: str, *flags: str) -> Path:
    """Every matrix has this type, but for the head, which has 8 bits as Qiln's does."""
    whole, partial = checkpoint.parent / "bf16.gguf", checkpoint.parent / "partial.gguf"
    file = checkpoint.parent / f"{kind}{''.join(flags)}.gguf"
    if not file.exists():
        converter = sys.executable, "-m", "benchmarks.numbered_gguf", source
        run(*converter, checkpoint, "--outtype", "bf16", "--outfile", whole, *flags)
        heads = "--output-tensor-type", "q8_0", "--token-embedding-type", "q8_0"
        run(source / "build/bin/llama-quantize", "--pure", *heads, whole, partial, kind)
        partial.rename(file)
        whole.unlink()
    return file


def peer_rates(
    source: Path, flags: list[str], file: Path, threads: int, deep: bool = False
) -> list[float]:
    def table(prompt: int | str, new: int, sequences: str) -> list[list[float]]:
        tool = source / "build/bin/llama-batched-bench", "-m", file, "-t", threads
        context = "-c", DEPTHS[-1] + 256 if deep else 1024
        text = run(*tool, *context, *flags, "-npp", prompt, "-ntg", new, "-npl", sequences)
        rows = re.findall(r"^\|\s+\d.*", text, re.MULTILINE)
        return [[float(cell) for cell in row.strip("| ").split("|")] for row in rows]

    prefill_column, decode_column = 5, 7
    if deep:  # the short prompt maps the weights in
        _, *rows = table(",".join(map(str, (64, *DEPTHS))), NEW_TOKENS, "1")
        return [row[column] for row in rows for column in (prefill_column, decode_column)]
    # Decode goes first, so that the prompt meets weights that are already in memory.
    one, many = table(SHORT_PROMPT, NEW_TOKENS, f"1,{SEQUENCES}")
    (long,) = table(PROMPT, 1, "1")
    return [long[prefill_column], one[decode_column], many[decode_column]]


def own_rates(llm: qiln.LLM) -> list[float]:
    return [
        PROMPT / speed.time_to_first_token(llm, PROMPT),
        speed.decode_rate(llm, NEW_TOKENS),
        speed.decode_rate(llm, NEW_TOKENS, SEQUENCES),
    ]


def own_deep_rates(llm: qiln.LLM) -> list[float]:
    rates, sampling = [], qiln.Sampling(max_tokens=NEW_TOKENS + 1, ignore_eos=True)
    for depth in DEPTHS:
        (result,) = llm.generate(speed.random_prompts(llm.info.vocab_size, 1, depth), sampling)
        decode = result.timings.decode_rate
        rates += [depth / (result.timings.total - NEW_TOKENS / decode), decode]
    return rates


def prepare_peers(checkpoint: Path, args: argparse.Namespace) -> dict[str, tuple]:
    """Each peer with each of its settings. The first peer's tools make the files."""
    peers = {}
    for source in args.peers:
        repacks = "--run-time-repack" in (source / "common/common.cpp").read_text()
        layout = ["--unmerged"] if repacks and args.shape.startswith("qwen") else []
        file = gguf_file(args.peers[0], checkpoint, SAME_BITS[args.weights], *layout)
        name = "ik_llama.cpp" if repacks else "llama.cpp"
        for flags in (LATENT_SETTINGS if args.shape == LATENT else SETTINGS)[name]:
            peers[f"{name} {flags}".strip()] = source, flags.split(), file
    return peers


def compare(package: Path, peers: dict[str, tuple], args: argparse.Namespace) -> None:
    rounds: dict[str, list[list[float]]] = {name: [] for name in ("Qiln", *peers)}
    deep = args.shape == LATENT
    titles, own = (DEEP_WORKLOADS, own_deep_rates) if deep else (WORKLOADS, own_rates)
    with qiln.LLM(package, prefix_cache=False, threads=args.threads) as llm:
        for _ in range(args.rounds):
            for name, rows in rounds.items():
                peer = peers.get(name)
                if not peer:  # maps the weights in, as the peers do when they start
                    # Only rows that want logits reach the last layer's experts.
                    llm.logits(speed.random_prompts(llm.info.vocab_size, 1, 256)[0])
                rows.append(peer_rates(*peer, args.threads, deep) if peer else own(llm))
                print(name, *(f"{rate:.1f}" for rate in rows[-1]), file=sys.stderr)
    rates = {
        name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in rounds.items()
    }
    best = [max(rates[name][column] for name in peers) for column in range(len(titles))]
    rates["Qiln / the best peer"] = [
        own / peer for own, peer in zip(rates["Qiln"], best, strict=True)
    ]
    print(f"{'tokens a second':<24}" + "".join(f"{title:>14}" for title in titles))
    for name, row in rates.items():
        print(f"{name:<24}" + "".join(f"{value:14.2f}" for value in row))


def measure_caches(checkpoint: Path) -> None:
    """A long chat's prefill, and a long context's memory."""
    with qiln.LLM(checkpoint, weights="int8", kv="float16", ctx_len=LONG_CONTEXT) as llm:
        history, reply, worst = [], [], -LONG_CONTEXT
        sampling = qiln.Sampling(max_tokens=40, ignore_eos=True)
        for text in speed.random_prompts(llm.info.vocab_size, TURNS, 50):
            # The reply comes back changed, as when a chat template drops its reasoning.
            history += reply[10:] + text
            (result,) = llm.generate([history], sampling)
            worst = max(worst, len(history) - result.cached_tokens - len(text) - len(reply[10:]))
            reply = result.token_ids
        print(f"{TURNS} turns: at most {worst} tokens prefilled beyond the new text and last reply")

    with qiln.LLM(checkpoint, weights="int8", kv="float16", ctx_len=LONG_CONTEXT) as llm:
        runner, process = llm.runner, psutil.Process()

        def private_bytes() -> int:
            return (usage := process.memory_info()).rss - usage.shared

        touched, step = set(), runner.step

        def counting_step(chunks):
            for chunk in chunks:
                touched.update(("page", page) for page in chunk.pages)
                touched.update(("window_page", page) for page in chunk.window_pages if page >= 0)
            return step(chunks)

        runner.step = counting_step
        speed.time_to_first_token(llm, 1)
        before = private_bytes()
        speed.time_to_first_token(llm, LONG_CONTEXT - 1)
        grown = private_bytes() - before
        positions = [
            min(kv.window or LONG_CONTEXT, runner.limits.ctx_len) for kv in llm.info.main.kv
        ]
        sizes = [2 * kv.numbers for kv in llm.info.main.kv]
        need = sum(count * size for count, size in zip(positions, sizes, strict=True))
        used = sum(memoryview(runner.memory(*each)).nbytes for each in touched)
        print(
            f"{LONG_CONTEXT} tokens: KV took {used / need:.2f}x the {need / 1e6:.0f} MB that its "
            f"windows need; with working memory, the process grew by {grown / 1e6:.0f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--peers", type=Path, nargs="+", help="source folders, built in build/")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--weights", choices=SAME_BITS, default="q8")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="0 only makes the files")
    parser.add_argument("--caches", action="store_true", help="on a narrow model with the same KV")
    args = parser.parse_args()
    if not (args.peers or args.caches):
        parser.error("give --peers or --caches")

    layers = args.layers or SHAPES[args.shape]["num_hidden_layers"]
    work = args.folder / f"{args.shape}-{layers}{'-narrow' if args.caches else ''}"
    checkpoint, package = work / "checkpoint", work / args.weights
    if not (checkpoint / "config.json").exists():
        heads = SHAPES[args.shape].get("num_key_value_heads", 2)
        narrow = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": heads}
        if args.shape == LATENT:
            narrow |= {"num_key_value_heads": heads, "moe_intermediate_size": 32}
        changes = narrow | {"vocab_size": 512} if args.caches else {}
        write_checkpoint(checkpoint, args.shape, layers, **changes)
    if args.caches:
        measure_caches(checkpoint)
        return
    peers = prepare_peers(checkpoint, args)
    if not package.exists():
        qiln.compile(checkpoint, package, weights=args.weights)
    if args.rounds:
        compare(package, peers, args)


if __name__ == "__main__":
    main()
