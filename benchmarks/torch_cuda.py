"""The torch target on CUDA, beside the same module run op by op, and transformers' generate."""

import argparse
import os
import tempfile
from functools import partial
from statistics import median
from time import perf_counter

import torch
import transformers

from qiln import LLM, Sampling

SMOLLM2_360M = {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
CASES = ((1, 128), (8, 128), (1, 1536))  # sequences, and the tokens of each prompt


def random_checkpoint(folder, layers, device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**{**SMOLLM2_360M, "num_hidden_layers": layers})
    with torch.device(device):
        transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def with_qiln(llm, prompts, tokens):
    results = llm.generate(prompts.tolist(), Sampling(max_tokens=tokens, ignore_eos=True))
    return [result.token_ids for result in results]


def with_transformers(model, prompts, tokens):
    prompts = prompts.to(model.device)
    settings = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None}
    output = model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
    return output[:, prompts.shape[1] :].tolist()


def seconds(generate, prompts, tokens):
    began = perf_counter()
    rows = generate(prompts, tokens)
    elapsed = perf_counter() - began
    assert [len(row) for row in rows] == [tokens] * len(prompts)
    return elapsed


def compare(contenders, sequences, length, tokens, rounds):
    """Decoding takes the time of `1 + tokens` new tokens, less the time of the first."""
    prompts = torch.randint(3, SMOLLM2_360M["vocab_size"], (sequences, length))
    cold = {name: seconds(run, prompts, 1 + tokens) for name, run in contenders.items()}
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            first = seconds(run, prompts, 1)
            times[name].append((first, seconds(run, prompts, 1 + tokens) - first))
    print(f"{sequences} x {length} prompt tokens, {tokens} more each")
    rates = {name: [sequences * tokens / rest for _, rest in each] for name, each in times.items()}
    for name, each in rates.items():
        ratio = median(each) / median(rates["transformers"])
        print(
            f"  {name:<18}{median(each):7.0f} tokens/s ({min(each):.0f} to {max(each):.0f})"
            f"{ratio:6.1f}x   first token {1e3 * median(t for t, _ in times[name]):6.1f} ms"
            f"   first call {cold[name]:.2f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=SMOLLM2_360M["num_hidden_layers"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    card = torch.cuda.get_device_name(args.device) if args.device != "cpu" else "CPU"
    print(f"{card}; torch {torch.__version__}; transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QILN_HOME"], folder = f"{scratch}/cache", f"{scratch}/model"
        random_checkpoint(folder, args.layers, args.device)
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        open_model = partial(LLM, folder, target="torch", torch_device=args.device)
        with open_model() as replayed, open_model() as eager:
            eager.runner.session.replayer = None
            contenders = {
                "qiln, CUDA graphs": partial(with_qiln, replayed),
                "qiln, op by op": partial(with_qiln, eager),
                "transformers": partial(with_transformers, peer.to(args.device)),
            }
            for sequences, length in CASES:
                compare(contenders, sequences, length, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
