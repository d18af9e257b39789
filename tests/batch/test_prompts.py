import json

import pytest

from qiln import Sampling
from qiln.batch.prompts import BadLine, Entry, PromptsFile, open_lines
from qiln.errors import OptionError, RequestError

PROMPTS = ["Why is the caf\u00e9 shut?", "Say \u732b \U0001f600", "one\u2028line"]
TEXT = "".join(f"{prompt}\n" for prompt in PROMPTS)
JSONL = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n\t\n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "joined": lambda text: text.replace("\n", "\n\ufeff").encode() + b"\x1a",
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
}
DEFAULT = Sampling(max_tokens=5, top_k=3)


@pytest.fixture
def read(tmp_path):
    def read(data, name="prompts", encoding=None, format=None):
        (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        prompts = PromptsFile(open_lines(str(path), encoding), str(path), format)
        return list(prompts.entries(DEFAULT, "usual", False))

    return read


@pytest.mark.parametrize("text", [TEXT, JSONL], ids=["text", "jsonl"])
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, text, saved_as):
    assert [entry.prompt for entry in read(SAVED_AS[saved_as](text))] == PROMPTS


def test_an_empty_file_has_no_prompts(read):
    assert read("") == read("\ufeff\r\n \n") == []


def test_another_encoding_is_never_guessed(read):
    data = "tea\ncaf\u00e9\nmilk".encode("cp1252")
    first, bad, last = read(data)
    assert (first.prompt, last.prompt, bad.line) == ("tea", "milk", 2)
    assert "not UTF-8" in bad.problem and "--encoding" in bad.problem
    assert read(data, encoding="cp1252")[1].prompt == "caf\u00e9"
    with pytest.raises(OptionError, match="klingon"):
        read(data, encoding="klingon")


def test_unmarked_utf_16_that_starts_beyond_latin_1_must_be_named(read):
    data = "\u732b\u304c\u597d\u304d\n\u72ac\n".encode("utf-16-le")
    assert "--encoding" in read(data)[-1].problem
    assert read(data, encoding="utf-16-le")[1].prompt == "\u72ac"


@pytest.mark.parametrize("text", ["a", "hi\n"])
@pytest.mark.parametrize("encoding", ["8", "8-sig", "16", "16-le", "16-be", "32-le", "32-be"])
def test_a_short_file_reads(read, text, encoding):
    assert [entry.prompt for entry in read(text.encode(f"utf-{encoding}"))] == [text.strip()]


def test_a_line_overrides_the_defaults(read):
    messages = [{"role": "user", "content": "hi"}]
    lines = [
        {"prompt": " a ", "max_tokens": 8.0, "seed": None, "id": {"row": 1}, "raw": True},
        {"prompt": [1, 2], "adapter": None, "logit_bias": {"3": -1}},
        {"prompt": None, "messages": messages, "adapter": "sql"},
        "bare",
    ]
    assert read("\n".join(map(json.dumps, lines))) == [
        Entry(1, " a ", Sampling(max_tokens=8, top_k=3), "usual", True, {"row": 1}),
        Entry(2, [1, 2], Sampling(max_tokens=5, top_k=3, logit_bias={3: -1}), None),
        Entry(3, messages, DEFAULT, "sql"),
        Entry(4, "bare", DEFAULT, "usual"),
    ]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"prompt": "a",}', "not valid JSON at column"),
        ("plain words", "not valid JSON"),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"promt": "a"}', "did you mean prompt"),
        ('{"prompt": "a", "messages": []}', "either"),
        ('{"prompt": 3}', "token ids"),
        ('{"messages": [1]}', "role"),
        ('{"prompt": "a", "temperature": NaN}', "temperature"),
        ('{"prompt": "a", "raw": "yes"}', "raw"),
        ("[1, 2]", "object"),
        ('{"prompt": "a", "id": ' + "[" * 200 + "]" * 200 + "}", "nested"),
        ('{"prompt": "' + "a" * 2000 + '"}', "limit of 1000"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_numbered_and_spoils_no_other(read, monkeypatch, line, problem):
    monkeypatch.setattr("qiln.batch.lines.MAX_LINE_CHARACTERS", 1000)
    first, bad, last = read(f'{{"prompt": "x"}}\n\n{line}\n{{"prompt": "y"}}')
    assert isinstance(bad, BadLine) and bad.line == 3 and problem in bad.problem
    assert (first.prompt, last.prompt, last.line) == ("x", "y", 4)


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (json.dumps([{"prompt": "a"}]), "p.json", "one JSON document"),
        (json.dumps({"prompt": "a"}, indent=1), "p", "one JSON document"),
        ("prompt,id\na,1", "p.csv", "table"),
    ],
)
def test_other_layouts_are_refused_unless_called_text(read, data, name, message):
    with pytest.raises(RequestError, match=message):
        read(data, name)
    assert [entry.prompt for entry in read(data, name, format="text")] == [
        line.strip() for line in data.split("\n")
    ]


def test_a_whole_prompt_in_the_wrong_encoding_is_refused(tmp_path):
    (tmp_path / "prompt").write_bytes(b"hello!")
    with pytest.raises(RequestError, match=r"cannot read|not UTF-16"):
        open_lines(str(tmp_path / "prompt"), "utf-16").whole()
