"""The tokenizer of a blob. Ollama's engine knows by the architecture what the file leaves out."""

import base64
import binascii
import re
from contextlib import suppress

from gguf import TokenType

from qiln.checkpoint.gguf.ollama.blob import Blob

_PRE_TOKENIZERS = {
    "glm4moelite": "glm4",
    "gptoss": "gpt-4o",
    "lfm2": "lfm2",
    "mistral3": "tekken",
    "nemotron_h": "tekken",
    "nemotron_h_moe": "tekken",
    "olmo3": "dbrx",
    "qwen25vl": "qwen2",
    "qwen3vl": "qwen2",
    "qwen3vlmoe": "qwen2",
}
_LLAMA3_TURN_END = 128009
_TAG = re.compile(r"<[^<>\s]+>")
_GEMMA_TEMPLATE = (
    "{{ bos_token }}"
    "{% macro shown(content) %}"
    "{% if content is string %}{{ content | trim }}{% else %}{% for part in content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}"
    "{% endfor %}{% endif %}"
    "{% endmacro %}"
    "{% set system = messages[0].role == 'system' %}"
    "{% for message in messages[system | int:] %}"
    "{{ '<start_of_turn>' + message.role | replace('assistant', 'model') + '\\n' }}"
    "{% if loop.first and system %}{{ shown(messages[0].content) + '\\n\\n' }}{% endif %}"
    "{{ shown(message.content) + '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)


def restate_vocabulary(blob: Blob) -> None:
    stated, tokens = blob.tokenizer, blob.tokenizer.get("tokens")
    if not isinstance(tokens, list):
        return
    is_llama3 = tokens[_LLAMA3_TURN_END : _LLAMA3_TURN_END + 1] == ["<|eot_id|>"]
    pre = "llama-bpe" if is_llama3 else _PRE_TOKENIZERS.get(blob.architecture)
    if pre and stated.get("pre", "default") == "default":
        stated["pre"] = pre
    if stated.get("pre") == "gemma4":
        stated["model"] = "gemma4"
    is_gemma = blob.architecture.startswith("gemma") and stated.get("model") != "gpt2"
    if is_gemma:
        stated.setdefault("add_space_prefix", False)
    with suppress(TypeError, binascii.Error):  # some blobs hold it as a list of base64's letters
        letters = "".join(stated.get("precompiled_charsmap", [0]))
        stated["precompiled_charsmap"] = list(base64.b64decode(letters))
    if not stated.keys() & {"add_padding_token", "add_unknown_token"}:  # only Ollama writes these
        return
    if is_llama3 or is_gemma:  # it says no where tokenizer_config.json is silent
        stated["add_bos_token"] = True
    if is_gemma and "<start_of_turn>" in tokens:
        blob.template = _GEMMA_TEMPLATE
    if is_gemma and stated.get("model") == "llama":
        _mark_tags(blob)
    if shape := blob.shape("token_embd.weight"):  # a picture's placeholder may have no row
        for key in stated.keys() & {"tokens", "scores", "token_type"}:
            if isinstance(stated[key], list) and not any(map(_is_word, tokens[shape[0] :])):
                stated[key] = stated[key][: shape[0]]


def _is_word(token: object) -> bool:
    return not _TAG.fullmatch(str(token))


def _mark_tags(blob: Blob) -> None:
    """Pieces such as <table> are matched whole, and no merge leads to them. They have no score."""
    lists = [blob.tokenizer.get(key) for key in ("tokens", "scores", "token_type")]
    if all(isinstance(each, list) and len(each) == len(blob.tokenizer["tokens"]) for each in lists):
        blob.tokenizer["token_type"] = [
            TokenType.USER_DEFINED
            if kind == TokenType.NORMAL and not score and not _is_word(token)
            else kind
            for token, score, kind in zip(*lists, strict=True)
        ]
