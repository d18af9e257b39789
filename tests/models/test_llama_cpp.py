"""A second oracle, in case Qiln and its reading of transformers share a mistake.

LLAMA_CPP names llama.cpp's source folder, with llama-simple built in build/bin.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from qiln import Sampling
from tests.models.stepping import IDS, open_model
from tests.models.test_mechanisms import GEMMA_EXPERTS
from tests.support.checkpoints import tiny_checkpoint, tiny_multimodal

SOURCE = os.environ.get("LLAMA_CPP")
PROMPT, NEW_TOKENS = IDS[:30], 24
# llama.cpp's delta rule takes only square states, and its gpt-oss has the published clamp built in.
SQUARE = {"linear_value_head_dim": 32, "head_dim": 256, "num_attention_heads": 2}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP is not set")]


def run(*command):
    root = Path(__file__).parents[2]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize(
    ("save", "family", "settings"),
    [
        (tiny_multimodal, "qwen3_5", SQUARE),
        (tiny_multimodal, "qwen3_5_moe", SQUARE),
        (tiny_multimodal, "gemma4", {"use_double_wide_mlp": True}),
        (tiny_multimodal, "gemma4", {**GEMMA_EXPERTS, "attention_k_eq_v": True}),
        (tiny_checkpoint, "gpt_oss", {"swiglu_limit": 7.0, "head_dim": 64}),
    ],
)
def test_llama_cpp_gives_the_same_greedy_tokens(tmp_path, save, family, settings):
    folder, file = (
        save(tmp_path / "model", family, tokenizer=False, **settings),
        tmp_path / "a.gguf",
    )
    converter = sys.executable, "-m", "benchmarks.numbered_gguf", SOURCE
    run(*converter, folder, "--outtype", "f32", "--outfile", file)
    text = "".join(f"[{token}]" for token in PROMPT)
    printed = run(f"{SOURCE}/build/bin/llama-simple", "-m", file, "-n", NEW_TOKENS, text)
    with open_model(folder) as llm:
        greedy = Sampling(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
        (result,) = llm.generate([PROMPT], greedy)
    assert len(set(result.token_ids)) > NEW_TOKENS // 3  # a loop would prove little
    assert list(map(int, re.findall(r"\d+", printed))) == PROMPT + result.token_ids
