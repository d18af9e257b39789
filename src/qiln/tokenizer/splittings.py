"""How byte-level tokenizers split a text into words. A GGUF file has only a name for it."""

from dataclasses import dataclass

from qiln.tokenizer.vocabularies import QWEN_WORDS

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN35_WORDS = QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")


def _cased_words(ending: str, number: str, but: str = "", slash: str = "/") -> str:
    """Words end where lower case turns to upper."""
    lead, upper = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + but + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + but + "]"
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n" + slash + r"]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{number}|{rest}"


_KIMI_WORDS = r"\p{Han}+|" + _cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}", r"&&[^\p{Han}]", "")
_DEEPSEEK_V3_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The letters that have a case, less some blocks that its tokenizer's list leaves out.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a]]"
)
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"


@dataclass(frozen=True)
class _Splitting:
    """What `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each splits the pieces of the one before
    whole_words: bool = False  # a piece that is a token is taken as it is
    bos: bool = False  # unless the file says
    nfc: bool = False  # likewise


_NAMED_SPLITTINGS = {
    "gpt-2 phi-2 granite-docling mellum roberta-bpe": _Splitting((_GPT2_WORDS,)),
    "mpt olmo modern-bert": _Splitting((_GPT2_WORDS,), nfc=True),
    "starcoder refact smollm codeshell command-r minerva-7b mellum2": _Splitting(
        (r"\p{N}", _GPT2_WORDS)
    ),
    "falcon": _Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2_WORDS, "[0-9]{3}")),
    "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")),
    "deepseek-llm": _Splitting(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _DEEPSEEK_CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3": _Splitting((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3_WORDS)),
    "kimi-k2": _Splitting((_KIMI_WORDS,), True),
    "glm4 glm5": _Splitting((_LLAMA3_WORDS,), True),
    "minicpm5": _Splitting((r"\p{N}{1,3}", _LLAMA3_WORDS), True),
    "llama3 llama-v3 llama-bpe falcon3 lfm2": _Splitting((_LLAMA3_WORDS,), True, bos=True),
    "dbrx smaug-bpe chatglm-bpe": _Splitting((_LLAMA3_WORDS,)),
    "qwen2 deepseek-r1-qwen": _Splitting((QWEN_WORDS,), nfc=True),
    "qwen35": _Splitting((_QWEN35_WORDS,), nfc=True),
    "tekken pixtral": _Splitting((_cased_words("", r"\p{N}"),), True, bos=True),
    "gpt-4o llama4 minimax-m2": _Splitting((_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
}
SPLITTINGS = {name: way for names, way in _NAMED_SPLITTINGS.items() for name in names.split()}
