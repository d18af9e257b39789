"""Writes a few random layers of Qwen3-30B-A3B's shape as a GGUF file, for benchmarks.packed.

python -m benchmarks.sparse_gguf FILE [Q8_0|Q4_0|MXFP4] [LAYERS]

The type is that of the experts; the other matrices are Q8_0. The vocabulary is cut in proportion
to the layers, so that the head has its real share of a step.
"""

import itertools
import sys

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, INNER, EXPERTS, CHOSEN = 2048, 768, 128, 8
HEADS, KV_HEADS, HEAD_DIM = 32, 4, 128
VOCABULARY_PER_LAYER = 3168


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    letters = sorted(ByteLevel.alphabet())
    pairs = list(itertools.product(letters, letters))[: size - len(letters) - 1]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*letters, *map("".join, pairs), "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(list(map(" ".join, pairs)))
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(file: str, experts: str = "Q8_0", layers: str = "3") -> None:
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(file, "qwen3moe")
    vocabulary = VOCABULARY_PER_LAYER * int(layers)
    writer.add_block_count(int(layers))
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER * CHOSEN)
    writer.add_expert_feed_forward_length(INNER)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(CHOSEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    add_tokenizer(writer, vocabulary)

    def matrix(name: str, *shape: int, kind: str = "Q8_0", size: float = 0.02) -> None:
        """Rows are drawn from a pool, which is much quicker than quantising them all."""
        dtype = gguf.GGMLQuantizationType[kind]
        pool = gguf.quantize(size * rng.standard_normal((1024, shape[-1]), np.float32), dtype)
        writer.add_tensor(f"{name}.weight", pool[rng.integers(0, 1024, shape[:-1])], None, dtype)

    def norm(name: str, size: int = WIDTH) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))

    matrix("token_embd", vocabulary, WIDTH, size=1)  # large, so that the token decides the routing
    matrix("output", vocabulary, WIDTH)
    norm("output_norm")
    for block in (f"blk.{layer}" for layer in range(int(layers))):
        for name in ("attn_norm", "ffn_norm"):
            norm(f"{block}.{name}")
        for name in ("attn_q_norm", "attn_k_norm"):
            norm(f"{block}.{name}", HEAD_DIM)
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            matrix(f"{block}.attn_{name}", heads * HEAD_DIM, WIDTH)
        matrix(f"{block}.attn_output", WIDTH, HEADS * HEAD_DIM)
        router = 0.02 * rng.standard_normal((EXPERTS, WIDTH), np.float32)
        writer.add_tensor(f"{block}.ffn_gate_inp.weight", router)
        for name, *shape in (("gate", INNER, WIDTH), ("up", INNER, WIDTH), ("down", WIDTH, INNER)):
            matrix(f"{block}.ffn_{name}_exps", EXPERTS, *shape, kind=experts)
    finish(writer)


if __name__ == "__main__":
    main(*sys.argv[1:])
