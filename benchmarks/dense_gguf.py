"""Writes a few random layers of SmolLM2-1.7B's shape as a GGUF file, for benchmarks.packed.

python -m benchmarks.dense_gguf FILE TYPE [LAYERS]

TYPE is that of every layer's matrices, such as IQ2_XS. Their blocks are random bytes, so no
importance matrix is needed. The tied head is Q6_K, and is cut in proportion to the layers.
"""

import sys

import gguf
import numpy as np

from benchmarks.sparse_gguf import add_tokenizer, finish

WIDTH, INNER, HEADS = 2048, 8192, 32
VOCABULARY_PER_LAYER = 2048


def ordinary_blocks(kind: gguf.GGMLQuantizationType, rng: np.random.Generator) -> np.ndarray:
    """Random blocks whose weights have about the size of trained ones, and a mean near zero."""
    blocks = rng.integers(0, 256, (2**16, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
        spread, mean = values.std(axis=1), values.mean(axis=1)
    return blocks[(spread > 0.01) & (spread < 0.04) & (np.abs(mean) < 0.005)]


def main(file: str, kind: str, layers: str = "8") -> None:
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(file, "llama")
    vocabulary = VOCABULARY_PER_LAYER * int(layers)
    writer.add_block_count(int(layers))
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(130000)
    add_tokenizer(writer, vocabulary)
    pools = {name: ordinary_blocks(gguf.GGMLQuantizationType[name], rng) for name in (kind, "Q6_K")}

    def matrix(name: str, rows: int, columns: int, kind: str = kind) -> None:
        dtype, pool = gguf.GGMLQuantizationType[kind], pools[kind]
        chosen = rng.integers(0, len(pool), (rows, columns // gguf.GGML_QUANT_SIZES[dtype][0]))
        writer.add_tensor(f"{name}.weight", pool[chosen].reshape(rows, -1), None, dtype)

    matrix("token_embd", vocabulary, WIDTH, "Q6_K")
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for block in (f"blk.{layer}" for layer in range(int(layers))):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{block}.{name}.weight", np.ones(WIDTH, np.float32))
        for name in ("q", "k", "v", "output"):
            matrix(f"{block}.attn_{name}", WIDTH, WIDTH)
        for name, *shape in (("gate", INNER, WIDTH), ("up", INNER, WIDTH), ("down", WIDTH, INNER)):
            matrix(f"{block}.ffn_{name}", *shape)
    finish(writer)


if __name__ == "__main__":
    main(*sys.argv[1:])
