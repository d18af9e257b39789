import json
import os
from pathlib import Path
from unicodedata import is_normalized

import pytest
from gguf import TokenType

import qiln
from qiln.checkpoint.gguf.container import read_container
from qiln.checkpoint.hub import locate
from qiln.errors import UnsupportedError
from qiln.tokenizer.gguf import gguf_tokenizer
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import BOS, EOS, PAD
from tests.support.gguf_files import converted, read_parts, write_gguf
from tests.support.sentencepiece import AS_IS, train_sentencepiece

# llama.cpp's models/ folder, or any other with its vocabularies and their expected ids.
VOCABULARIES = Path(os.environ.get("QILN_GGUF_VOCABULARIES", "gguf-vocab"))
NAMES = (
    "gpt-2 llama-spm phi-3 starcoder llama-bpe qwen2 qwen35 gemma-4 falcon mpt deepseek-coder "
    "deepseek-llm command-r refact"
)
TEXTS = [
    "Hello, world! It's 2024; they'LL pay $1234567.",
    "  two  spaces\n\n\tdef f(x):\r\n    return x  \n",
    "na\u00efve \u732b\u732b \U0001f600 \u0663\u0663 \u00bd",
    "<|im_start|>user\nHi<|im_end|> <|endoftext|>",
]


def described(folder, pre, **more):
    """A byte-level tokenizer as the converter describes it."""
    saved = json.loads(load_tokenizer(folder).backend.to_str())
    added = {token["content"]: token["id"] for token in saved["added_tokens"]}
    ids = {**saved["model"]["vocab"], **added}
    tokens = sorted(ids, key=ids.get)
    stated = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [int(TokenType.CONTROL if t in added else TokenType.NORMAL) for t in tokens],
        "merges": list(map(" ".join, saved["model"]["merges"])),
        **more,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in stated.items() if value is not None}


@pytest.mark.parametrize("name", NAMES.split())
def test_ids_equal_those_that_llama_cpp_expects(name):
    path = VOCABULARIES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"set QILN_GGUF_VOCABULARIES to a folder that has {path.name}")
    tokenizer = gguf_tokenizer(read_container([path]).metadata, name)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    texts = texts if texts[-1] else texts[:-1]
    for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        if tokenizer.backend.normalizer and not is_normalized("NFC", text):
            continue  # Qwen's own tokenizer composes such text, and llama.cpp does not
        assert tokenizer.encode(text, add_special=False) == list(map(int, ids.split())), text
        assert tokenizer.decode(list(map(int, ids.split()))) == text


@pytest.mark.parametrize(
    ("model", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_ids_equal_those_of_the_original_tokenizer(model, pre, tmp_path):
    folder = locate(model, ["tokenizer*.json"])
    original, tokenizer = load_tokenizer(folder), gguf_tokenizer(described(folder, pre), model)
    tokenizer.save(tmp_path)
    for text in TEXTS:
        assert (
            tokenizer.encode(text) == load_tokenizer(tmp_path).encode(text) == original.encode(text)
        )


def test_ids_equal_those_of_sentencepiece(tmp_path):
    reference, lines = train_sentencepiece(tmp_path, model_type="bpe", **AS_IS)
    ids = range(reference.vocab_size())
    stated = {
        "model": "llama",
        "tokens": list(map(reference.id_to_piece, ids)),
        "scores": list(map(reference.get_score, ids)),
        "token_type": [2, 3, 3, *(6 if reference.is_byte(i) else 1 for i in ids[3:])],
        "bos_token_id": 1,
    }
    tokenizer = gguf_tokenizer({f"tokenizer.ggml.{k}": v for k, v in stated.items()}, "m")
    for text in (*TEXTS, *lines):
        assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("pre", ["unheard-of", "default", None])
def test_an_unknown_pre_tokenizer_is_never_guessed(tokenizer_folder, tmp_path, pre):
    metadata, tensors = read_parts(converted("llama", tmp_path))
    path = write_gguf(
        tmp_path / "m.gguf", {**metadata, **described(tokenizer_folder, pre)}, tensors
    )
    with pytest.raises(UnsupportedError, match=f"pre-tokenizer {pre!r}.*tokenizer="):
        qiln.export(path)
    assert (qiln.export(path, tokenizer=tokenizer_folder).parent / "tokenizer.json").exists()


def test_templates_stop_tokens_and_sampling_come_from_the_file(tokenizer_folder, tmp_path):
    metadata, tensors = read_parts(converted("llama", tmp_path))
    ends = {"bos_token_id": BOS, "eos_token_id": EOS, "eot_token_id": 7, "add_bos_token": True}
    templates = {
        "default": "<s>{% for m in messages %}{{ m.content }}<pad>{% endfor %}",
        "tool_use": "<s>t",
    }
    metadata.update(described(tokenizer_folder, "gpt-2", **ends))
    metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"] = (
        templates.values()
    )
    metadata["general.sampling.temp"] = 0.6
    with qiln.LLM(write_gguf(tmp_path / "m.gguf", metadata, tensors)) as llm:
        assert llm.info.stop_ids == (EOS, 7, PAD)
        assert llm.tokenizer.templates == templates
        assert llm.tokenizer.encode("a test") == load_tokenizer(tokenizer_folder).encode("a test")
        assert llm.recommended_sampling.temperature == 0.6


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "{{ '<' + 's>' }}"])
@pytest.mark.parametrize("adds", [True, False])
def test_a_chat_has_one_bos_if_prompts_have_one(tiny_llama, start, adds):
    """As llama.cpp's server gives, whether or not the template writes it."""
    metadata = described(tiny_llama, "gpt-2", bos_token_id=BOS, add_bos_token=adds)
    template = (start or "  ") + "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = gguf_tokenizer({**metadata, "tokenizer.chat_template": template}, "a.gguf")
    ids = tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    assert ids == [BOS] * bool(adds or start) + tokenizer.encode("Hello", add_special=False)
