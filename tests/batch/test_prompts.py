import bz2
import gzip
import json
import lzma
import random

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


@pytest.mark.parametrize(
    ("encoding", "plain_lines", "text"),
    [
        ("cp1252", 0, "caf\u00e9"),
        ("cp1252", 5000, "caf\u00e9"),
        ("cp1252", 5000, "It\u2019s \xa35 \u2013 \xbfQu\xe9 a\xf1o?"),
        ("cp1251", 1, "\u041f\u043e\u0447\u0435\u043c\u0443 \u043d\u0435\u0431\u043e?"),
        ("cp932", 1, "\u732b\u304c\u597d\u304d\u3067\u3059\u3002\u7a7a\u306f\u9752\u3044"),
    ],
    ids=lambda value: ascii(value)[:8],
)
def test_a_code_page_is_read_and_named(read, capsys, encoding, text, plain_lines):
    prompts = ["My order is late"] * plain_lines + [text]
    assert [entry.prompt for entry in read("\n".join(prompts).encode(encoding))] == prompts
    assert capsys.readouterr().err.count(f"is read as {encoding}") == 1


def test_a_given_encoding_is_obeyed(read, capsys):
    data = "tea\ncaf\u00e9\nmilk".encode("cp1252")
    first, bad, last = read(data, encoding="utf-8")
    assert (first.prompt, last.prompt, bad.line) == ("tea", "milk", 2)
    assert "not UTF-8" in bad.problem and "--encoding" in bad.problem
    assert read(data, encoding="cp1251")[1].prompt == "caf\u0439" and not capsys.readouterr().err
    with pytest.raises(OptionError, match="klingon"):
        read(data, encoding="klingon")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf_16_may_start_beyond_latin_1(read, encoding):
    prompts = ["\u201cWhy is the sky blue?\u201d", "Say hi"]
    assert [entry.prompt for entry in read("\n".join(prompts).encode(encoding))] == prompts


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "line",
    [
        "\u732b\u304c\u597d\u304d",
        "\u4e0a\u4e00\u4e2a" * 30,
        "\u041c\u0438\u0440",
        "\U0001f600",
        "===",
    ],
)
def test_unmarked_utf_16_is_read_rightly_or_refused(read, encoding, line):
    for count in (1, 3, 50):
        data = f"{line}\n".encode(encoding) * count
        try:
            assert [entry.prompt for entry in read(data)] == [line] * count
        except RequestError as error:
            assert "--encoding" in str(error)
        assert [entry.prompt for entry in read(data, encoding=encoding)] == [line] * count


@pytest.mark.parametrize("start", [b"\0a", b"a\0", b"\xff"])
def test_a_bad_byte_at_the_very_start_spoils_only_its_line(read, start):
    bad, *rest = read(start + b"bc\n" + TEXT.encode() * 3)
    assert isinstance(bad, BadLine) and [entry.prompt for entry in rest] == PROMPTS * 3


def test_terminal_colours_are_text_and_random_bytes_are_not(read):
    assert read(b"\x1b[31mno\x1b[0m\n")[0].prompt == "\x1b[31mno\x1b[0m"
    for seed in range(20):
        with pytest.raises(RequestError, match="not text"):
            read(random.Random(seed).randbytes(3000))


@pytest.mark.parametrize("encoding", ["16-le", "16-be", "32-le", "32-be"])
def test_a_few_unmarked_bytes_never_run_as_another_text(read, encoding):
    assert [entry.prompt for entry in read("Why is it so?\n".encode(f"utf-{encoding}"))] == [
        "Why is it so?"
    ]
    for text in ("a", "hi\n"):
        try:
            assert all("--encoding" in bad.problem for bad in read(text.encode(f"utf-{encoding}")))
        except RequestError as error:
            assert "--encoding" in str(error)


@pytest.mark.parametrize("text", ["a", "hi\n"])
@pytest.mark.parametrize("encoding", ["8", "8-sig", "16", "32"])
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
        (json.dumps([{"prompt": "a"}], indent=1), "p.txt", "one JSON document"),
        ('["a", "b"]', "p.txt", "one JSON document"),
        ("prompt,id\na,1", "p.xls", "save the sheet as CSV"),
        ("Hello", "p.zip", "unpack it"),
        ("Hello", "p.rtf", "no .rtf files"),
        ("- Hello", "p.yaml", "no .yaml files"),
    ],
)
def test_other_layouts_are_refused_unless_called_text(read, data, name, message):
    with pytest.raises(RequestError, match=message):
        read(data, name)
    assert [entry.prompt for entry in read(data, name, format="text")] == [
        line.strip() for line in data.split("\n")
    ]


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("prompt,id\na,1", "p.csv"),
        ('id,prompt\n1,"Hello, you"\n2,Bye', "p"),
        ("id;Prompt\n1;Hello; you", "p.txt"),
        ("My prompts\nid;Prompt\n1;Hello", "p.txt"),
        ("id, prompt\n1, Hello", "p"),
        ("1\tHello\n2\tBye", "p"),
        ("prompt\nHello\nBye", "p"),
        ("sep=;\nHello", "p"),
        ('prompt,when it was sent to us\na,1\n"b\nc",2', "p"),
    ],
)
def test_a_tables_lines_are_not_prompts_unless_it_is_called_text(read, tmp_path, data, name):
    assert [entry.prompt for entry in read(data, name, format="text")] == data.split("\n")
    path = str(tmp_path / name)
    assert PromptsFile(open_lines(path, None), path).format == "csv"


@pytest.mark.parametrize("name", ["p.jsonl.gz", "p.jsonl", "p"])
@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_compressed_file_reads_like_its_content(read, module, name):
    data = module.compress(JSONL.encode("utf-16"))
    assert [entry.prompt for entry in read(data, name)] == PROMPTS
    with pytest.raises(RequestError, match="cannot read"):
        read(data[:-12], name)


@pytest.mark.parametrize(
    "first", ['{"prompt": "caf\u00e9"}'.encode("cp1252"), b"# my prompts", b"// mine", b"Title"]
)
def test_a_bad_first_line_of_json_lines_costs_no_other(read, first):
    bad, *rest = read(first + b"\n" + JSONL.encode(), "p.jsonl")
    assert isinstance(bad, BadLine) and [entry.prompt for entry in rest] == PROMPTS


def test_a_request_never_runs_as_text_unless_that_is_asked_for(read):
    data = TEXT + '{"prompt": "a"}'
    assert "JSON Lines" in read(data)[-1].problem
    assert read(data, format="text")[-1].prompt == '{"prompt": "a"}'


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nHi, there",
        "What is 1,000 squared?\nAnd 2,000?",
        "# Write a title\n- one\n- two",
        '["Quoted] words\n[1] is a note',
        "Question: why; how\nQuestion: when; where",
    ],
)
def test_prose_that_is_a_little_like_another_format_is_text(read, text):
    assert [entry.prompt for entry in read(text, "p.txt")] == text.split("\n")


def test_a_whole_prompt_in_the_wrong_encoding_is_refused(tmp_path):
    (tmp_path / "prompt").write_bytes(b"hello!")
    with pytest.raises(RequestError, match=r"cannot read|not UTF-16"):
        open_lines(str(tmp_path / "prompt"), "utf-16").whole()
