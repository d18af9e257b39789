import csv
import json
import os

import pandas as pd
import pytest

from qiln.cli import main
from qiln.media.audio import reading
from tests.support.audio import encoded
from tests.support.listener import WORDS, spoken

LONG = [WORDS[n % 7] for n in range(60)]


@pytest.fixture
def qiln(listener, tiny_llama, tmp_path, monkeypatch, capsys):
    """Gives the status, stdout and stderr. `qiln.loads` counts the models that it opened."""

    def load(**arguments):
        run.loads += 1
        return listener.llm(tiny_llama)

    def run(*arguments):
        listener.windows.clear()
        return main(["transcribe", str(tiny_llama), *arguments]), *capsys.readouterr()

    run.loads = 0
    monkeypatch.setattr("qiln.batch.speech.run.LLM", load)
    monkeypatch.chdir(tmp_path)
    record("talk.wav", "one", "end.", "two")
    return run


def record(name, *words):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb") as file:
        file.write(encoded(spoken(*words)))


def text_of(name):
    with open(name, encoding="utf-8") as file:
        return file.read()


def test_each_format_is_the_same_printed_or_saved(qiln):
    expected = {
        "text": "one end.\ntwo\n",
        "srt": "1\n00:00:00,200 --> 00:00:01,800\none end.\n\n"
        "2\n00:00:02,200 --> 00:00:02,800\ntwo\n\n",
        "vtt": "WEBVTT\n\n00:00:00.200 --> 00:00:01.800\none end.\n\n"
        "00:00:02.200 --> 00:00:02.800\ntwo\n\n",
    }
    for format, suffix in (("text", "txt"), ("srt", "srt"), ("vtt", "vtt"), ("json", "json")):
        status, printed, _ = qiln("talk.wav", "--format", format)
        assert (status, printed) == (0, expected.get(format, printed))
        assert qiln("talk.wav", "--output", f"talk.{suffix}")[:2] == (0, "")
        assert text_of(f"talk.{suffix}") == printed
    saved = json.loads(printed)
    assert (saved["file"], saved["text"], saved["language"]) == ("talk.wav", "one end. two", "en")
    assert qiln("talk.wav", "--timestamps", "word")[1].splitlines()[1] == "1.20\t1.80\tend."


def test_words_stay_text_in_subtitles_and_tables(qiln):
    record("-odd.wav", "=SUM(1)", "<b>&-->")
    assert "=SUM(1) &lt;b&gt;&amp;--&gt;\n" in qiln("--format", "vtt", "--", "-odd.wav")[1]
    cue = qiln("--format", "srt", "--", "-odd.wav")[1]
    assert cue.count("-->") == 1 and "<b>" not in cue
    qiln("--output", "odd.csv", "--", "-odd.wav")
    (row,) = csv.DictReader(text_of("odd.csv").splitlines())
    assert (row["file"], row["text"]) == ("'-odd.wav", "'=SUM(1) <b>&-->")


@pytest.mark.parametrize("name", ["all.csv", "all.parquet", "all.xlsx", "all.jsonl", "all.json"])
def test_a_folder_becomes_a_table_in_which_bad_files_fail_alone(qiln, name):
    record("calls/b/two.WAV", "two")
    record("calls/.hidden.wav", "zero")
    record("calls/cut.wav", "three", "four")
    os.truncate("calls/cut.wav", 32100)
    for path, content in (("calls/a.mp3", ""), ("calls/c.ogg", "words"), ("calls/notes.pdf", "")):
        with open(path, "w") as file:
            file.write(content)
    status, _, errors = qiln("calls", "--output", name)
    assert status == 2 and "calls/a.mp3 is empty" in errors and "calls/c.ogg is not audio" in errors
    assert "notes.pdf" in errors and "calls/cut.wav is cut short" in errors
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": pd.read_excel}
    read |= {"json": pd.read_json, "jsonl": lambda path: pd.read_json(path, lines=True)}
    table = read[name[4:]](name).set_index("file")
    assert dict(table.text.dropna()) == {"calls/cut.wav": "three", "calls/b/two.WAV": "two"}
    assert list(table.error.dropna().index) == ["calls/a.mp3", "calls/c.ogg"]
    assert list(table.notice.dropna().index) == ["calls/cut.wav"]


def test_a_table_can_have_a_row_for_each_segment(qiln):
    qiln("talk.wav", "--output", "talk.tsv", "--timestamps", "segment")
    table = pd.read_csv("talk.tsv", sep="\t")
    assert (list(table.text), list(table.start)) == (["one end.", "two"], [0.2, 2.2])


def test_results_are_found_by_content(qiln, listener):
    record("calls/a.wav", "one")
    record("calls/b.wav", "two")
    qiln("calls", "--output", "all.csv")
    os.rename("calls/a.wav", "calls/z.wav")
    assert qiln("calls", "--output", "all.csv")[0] == 0 and qiln.loads == 1
    record("calls/b.wav", "three")
    assert "1 kept from before" in qiln("calls", "--output", "all.csv")[2]
    assert len(listener.windows) == 1 and list(pd.read_csv("all.csv").text) == ["three", "one"]
    status, _, errors = qiln("calls", "--output", "all.csv", "--task", "translate")
    assert status == 2 and "choose another --output" in errors


def test_a_long_recording_carries_on_from_its_last_window(qiln, listener, monkeypatch):
    record("long.wav", *LONG)
    whole, count = qiln("long.wav", "--format", "srt")[1], len(listener.windows)

    def advance(printer, file, window):
        if window.seconds > 30:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("qiln.cli.commands.transcribe._Printer.advance", advance)
        assert qiln("long.wav", "--output", "long.srt")[0] == 130
    assert not os.path.exists("long.srt")
    assert qiln("long.wav", "--output", "long.srt")[0] == 0
    assert text_of("long.srt") == whole and len(listener.windows) <= count / 2
    assert not os.path.exists(".long.srt.windows")


def test_an_output_folder_has_a_file_each_and_keeps_edits(qiln):
    for name, word in (
        ("a.wav", "one"),
        ("b.wav", "two"),
        ("b.flac", "three"),
        ("c/a.wav", "four"),
    ):
        record(f"calls/{name}", word)
    assert qiln("calls", "--output", "out/")[0] == 0
    names = ("a.txt", "b.wav.txt", "b.flac.txt", "c/a.txt")
    assert [text_of(f"out/{name}") for name in names] == ["one\n", "two\n", "three\n", "four\n"]
    with open("out/a.txt", "a") as file:
        file.write("mine")
    record("calls/d.wav", "five")
    status, _, errors = qiln("calls", "--output", "out")
    assert status == 2 and "a.txt has been changed" in errors and "3 kept" in errors
    assert (text_of("out/a.txt"), text_of("out/d.txt")) == ("one\nmine", "five\n")


def test_mistakes_are_refused_before_a_model_is_loaded(qiln, monkeypatch):
    record("other/talk.wav", "two")
    os.mkdir("nothing")
    for arguments, complaint in (
        (["missing.wav", "--output", "a.srt"], "missing.wav cannot be read"),
        (["nothing"], "holds no recording"),
        (["talk.wav", "other", "--output", "a.srt"], "--output FOLDER/ --format srt"),
        (["talk.wav", "other", "--output", "out/"], "would both be written"),
        (["talk.wav", "--output", "a.srt", "--format", "vtt"], "is not named as"),
        (["talk.wav", "--output", "a.docx"], "with / for a folder"),
        (["talk.wav", "--output", "talk.wav", "--format", "text"], "exists already"),
        (["talk.wav", "--format", "srt", "--timestamps", "none"], "need times"),
    ):
        status, _, errors = qiln(*arguments)
        assert status == 2 and complaint in errors
    monkeypatch.setattr(reading, "find_spec", lambda name: None)
    assert "pip install 'qiln[audio]'" in qiln("talk.wav")[2]
    assert qiln.loads == 0 and sorted(os.listdir()) == ["nothing", "other", "talk.wav"]
