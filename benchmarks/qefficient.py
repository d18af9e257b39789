"""Decoding through QEfficient's interface, against `LLM.generate` on the same package."""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from statistics import median
from time import perf_counter

import numpy as np

import QEfficient
from QEfficient.generation.cloud_infer import QAICInferenceSession
from qiln import LLM, Sampling

PROMPT = "Here is a very long story about a dragon. Once upon a time"
CHUNK = 32


def timed(call):
    began = perf_counter()
    with redirect_stdout(io.StringIO()):
        tokens = call()
    return tokens, len(tokens) / (perf_counter() - began)


def hand_written_loop(session, ids, count):
    padding = CHUNK - len(ids)
    inputs = {
        "input_ids": np.array([ids + [0] * padding]),
        "position_ids": np.array([[*range(len(ids)), *[-1] * padding]]),
    }
    tokens = []
    for position in range(len(ids), len(ids) + count):
        chosen = session.run(inputs)["logits"].argmax(2)
        tokens.append(int(chosen[0, 0]))
        inputs = {"input_ids": chosen, "position_ids": np.array([[position]])}
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        _, onnx = QEfficient.export(args.model)
        sizes = {"prompt_len": CHUNK, "ctx_len": CHUNK + args.tokens}
        qpc = QEfficient.compile(onnx, scratch, args.threads, target="cpu", **sizes)
        session = QAICInferenceSession(qpc)
        session.skip_buffers(name for name in session.binding_index_map if name.startswith("past_"))
        with LLM(qpc, prefix_cache=False) as llm:
            sampling, ids = Sampling(max_tokens=args.tokens), llm.tokenizer.encode(PROMPT)
            wanted = llm.generate([PROMPT], sampling)[0].token_ids

            def exec_kv():
                info = QEfficient.cloud_ai_100_exec_kv(
                    llm.tokenizer, qpc, PROMPT, generation_len=args.tokens, session=session
                )
                return info.generated_ids[0][0, : len(wanted)].tolist()

            ways = {
                "LLM.generate": lambda: llm.generate([PROMPT], sampling)[0].token_ids,
                "cloud_ai_100_exec_kv(session=)": exec_kv,
                "a loop over QAICInferenceSession": lambda: hand_written_loop(
                    session, ids, len(wanted)
                ),
            }
            rounds = [[timed(way) for way in ways.values()] for _ in range(args.rounds + 1)][1:]

    print(f"{args.model}, mxfp6, {args.threads} threads; {len(wanted)} tokens, whole calls")
    for column, name in enumerate(ways):
        assert all(row[column][0] == wanted for row in rounds), f"{name} gave other tokens"
        rate = median(row[column][1] for row in rounds)
        ratio = median(row[column][1] / row[0][1] for row in rounds)
        print(f"  {name:<34}{rate:7.1f} tokens/s {ratio:7.1%}")
    print("Target: at least 95%")


if __name__ == "__main__":
    main()
