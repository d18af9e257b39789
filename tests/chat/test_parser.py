import json
import random
from dataclasses import astuple

import pytest

from qiln.chat import ToolCall, parse_reply
from qiln.chat.parser import ReplyParser
from qiln.chat.syntax import Expectation
from qiln.chat.syntaxes import NAMES, syntax_named
from qiln.chat.tools import read_tools
from qiln.errors import RequestError

TOOLS = [{"name": "f", "parameters": {"properties": {"u": {"type": "string"}}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"u": "C"}}\n</tool_call>'
AWKWARD = {"u": 'a "b" \\ é\n}', "n": -1.5, "deep": {"list": [True, None, {}, []], "k": "v"}}


def parts_of(pieces, name="qwen3-hermes", cut=False):
    parser = ReplyParser(syntax_named(name), read_tools(TOOLS), Expectation())
    parts = []
    for piece in pieces:
        parser.feed(piece)
        parts += parser.take()
    return parser.finish(cut), parts + parser.take()


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        (" a <tool_cal b < \n", " a <tool_cal b < \n", []),
        (CALL[:30], CALL[:30], []),
        (CALL.replace('"f"', '"unknown"'), CALL.replace('"f"', '"unknown"'), []),
        ("So " + CALL.replace('"C"', "NaN"), "So " + CALL.replace('"C"', "NaN"), []),
        (CALL.replace('"C"', "1e999"), CALL.replace('"C"', "1e999"), []),
        (CALL.replace("C", "</tool_call>"), "", [{"u": "</tool_call>"}]),
        (CALL.replace("C", "a\nb"), "", [{"u": "a\nb"}]),
        (CALL.replace("arguments", "parameters"), "", [{"u": "C"}]),
        (CALL.removesuffix("</tool_call>"), "", [{"u": "C"}]),
        ('<tool_call>[{"name": "f"}, {"name": "f"}]</tool_call>', "", [{}, {}]),
        (f"<tool_call>oops</tool_call>\n{CALL}", "<tool_call>oops</tool_call>", [{"u": "C"}]),
        (f"<think>Not {CALL}, no.</think>\n\nHi", "Hi", []),
    ],
)
def test_however_the_text_is_cut_what_is_no_call_stays_text(text, content, arguments):
    for pieces in ([text], text):
        reply, _ = parts_of(pieces)
        assert (reply.content, [call.arguments for call in reply.tool_calls]) == (
            content,
            arguments,
        )


@pytest.mark.parametrize("name", NAMES)
def test_arguments_stream_and_are_never_valid_before_the_call_is_whole(name):
    calls = [ToolCall("f", AWKWARD), ToolCall("f", {})]
    assert parse_reply(syntax_named(name).write(calls), name, TOOLS).tool_calls == calls
    text = syntax_named(name).write(calls[:1])
    for cut in range(len(text) + 1):
        reply, parts = parts_of(text[:cut], name, cut=True)
        sent = [part.text for part in parts if part.kind == "arguments"]
        if reply.tool_calls:
            assert json.loads("".join(sent)) == AWKWARD and len(sent) > 8
        else:
            with pytest.raises(ValueError):
                json.loads("".join(sent))
    assert reply.tool_calls


@pytest.mark.parametrize("name", NAMES)
def test_damaged_replies_parse_alike_however_they_are_split(name):
    syntax, rng = syntax_named(name), random.Random(name)
    sound = "".join(astuple(syntax.reasonings[0])) + syntax.write([ToolCall("f", AWKWARD)] * 2)
    scraps = [*syntax.markers.split("\0"), *"{}[]()\"'\\,:= \n", "[" * 100]
    for _ in range(60):
        text = sound
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(scraps) + text[at + rng.randrange(4) :]
        assert parts_of(text, name)[0] == parts_of([text], name)[0], text


def test_only_the_end_of_a_prompt_opens_reasoning():
    assert parse_reply("a</think>b", prompt="assistant\n<think>\n").reasoning == "a"
    assert parse_reply("a", prompt="user: <think> assistant:").content == "a"


def test_an_unknown_format_is_refused_with_the_nearest():
    with pytest.raises(RequestError, match="qwen3-xml"):
        parse_reply("", format="qwen-xml")
