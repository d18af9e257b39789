"""Whatever a model writes, in any syntax, is parsed, and alike however it is split."""

import json
from dataclasses import astuple

from qiln.chat import ToolCall
from qiln.chat.syntaxes import NAMES, syntax_named
from tests.chat.test_parser import AWKWARD, parts_of
from tests.support.fuzz import fuzz, mutate_bytes

SCRAPS = ("1e999", "NaN", "9" * 5000, "\\ud800", "\\x", "[" * 2000, '{"a":' * 2000, "f", "\0")


def test_any_reply():
    def attempt(rng):
        syntax = syntax_named(name := rng.choice(NAMES))
        text = "".join(astuple(syntax.reasonings[0])) + syntax.write([ToolCall("f", AWKWARD)] * 2)
        for _ in range(rng.randrange(3)):
            scrap = rng.choice(rng.choice((SCRAPS, syntax.markers.split("\0"))))
            at = text.find("-1.5") if rng.random() < 0.3 else rng.randrange(len(text))
            text = text[:at] + scrap + text[at + rng.choice((0, 4, 20)) :]
        if rng.random() < 0.5:
            text = mutate_bytes(rng, text.encode()).decode(errors="replace")
        size, cut = rng.choice((1, 3, 17)) * (1 + len(text) // 1000), rng.random() < 0.5
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        reply, parts = parts_of(pieces, name, cut)
        assert reply == parts_of([text], name, cut)[0]
        for part in parts:
            part.text.encode()  # or it could not be sent
            if part.kind == "called":
                assert json.loads(part.text) == part.call.arguments
                json.dumps(part.call.arguments, allow_nan=False)

    fuzz(attempt, rounds=200, refusals=())
