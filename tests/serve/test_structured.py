import json
import re
import sys
from enum import Enum

import jsonschema
import numpy as np
import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from qiln import Sampling
from qiln.engine.sampling.grammar import BETWEEN_TAGS, MAX_GRAMMAR_BYTES, Grammars
from qiln.errors import RequestError, UnsupportedError
from qiln.tokenizer.tokenizer import wrap_tokenizer
from tests.support.checkpoints import EOS, VOCAB

HELLO = [{"role": "user", "content": "Hello"}]


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = {
    "bounds": record(
        age={"type": "integer", "minimum": -3, "maximum": 130},
        share={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        name={"type": "string", "minLength": 2, "maxLength": 6},
    ),
    "choices": {"enum": ["größe", 'a"b', 3, None, {"a": [1]}]},
    "array": {
        "type": "array",
        "items": {"type": ["boolean", "null"]},
        "minItems": 2,
        "maxItems": 5,
    },
    "formats": record(
        day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{3}$"}
    ),
    "recursive": {
        "$defs": {"link": record(to={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]})},
        "$ref": "#/$defs/link",
    },
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 9999},
    "anything": {},
}


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("model", ["tiny", "sql"])
def test_every_finished_reply_validates(server, model, name):
    wanted = {"type": "json_schema", "json_schema": {"name": name, "schema": SCHEMAS[name]}}
    reply = server.client.chat.completions.create(
        model=model, messages=HELLO, response_format=wanted, n=24, seed=0, temperature=1.5
    )
    finished = [
        choice.message.content for choice in reply.choices if choice.finish_reason == "stop"
    ]
    assert len(finished) >= 6 and len(set(finished)) > 1
    for text in finished:
        jsonschema.validate(json.loads(text), SCHEMAS[name])


def test_json_object_gives_an_object(server):
    reply = server.client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        response_format={"type": "json_object"},
        logit_bias={"1": 5, "92": 3},  # a quote and a closing brace, or a random model never ends
        n=8,
        seed=0,
    )
    finished = [
        choice.message.content for choice in reply.choices if choice.finish_reason == "stop"
    ]
    assert finished and all(isinstance(json.loads(text), dict) for text in finished)


def test_the_client_parses_a_reply_into_a_pydantic_model(server):
    class Pet(pydantic.BaseModel):
        kind: Enum("Kind", {"cat": "cat", "dog": "dog"})
        tame: bool

    reply = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Pet)
    assert isinstance(reply.choices[0].message.parsed, Pet)


@pytest.mark.parametrize("regex", [r"[0-9]{2,4}(/[a-c]+)?", "(ja|nein|はい)\n", "a*", "<s>"])
@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_finished_reply_matches_its_regex(twin, regex, ignore_eos):
    each = [Sampling(regex=regex, temperature=2, seed=s, ignore_eos=ignore_eos) for s in range(12)]
    for result in twin.generate(["Hi"] * 12, each):
        assert result.finish_reason == "stop" and re.fullmatch(regex, result.text)


def test_a_constrained_request_and_its_batch_mates_are_as_if_alone(twin):
    each = [Sampling(json_schema=json.dumps(SCHEMAS["formats"])), Sampling(max_tokens=30)]
    together = [result.token_ids for result in twin.generate(["Hi"] * 2, each)]
    assert together == [twin.generate(["Hi"], sampling)[0].token_ids for sampling in each]


def test_a_reply_cut_short_says_so(twin):
    assert twin.generate(["Hi"], Sampling(regex="x{9}", max_tokens=8))[0].finish_reason == "length"
    assert twin.generate(["Hi"], Sampling(regex="x{9}", max_tokens=9))[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"x-guidance": {"lenient": True}, "not": {"const": 1}}}, "not"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "elsewhere.json"}}, "elsewhere"),
        ({"json_schema": {"title": "x" * MAX_GRAMMAR_BYTES}}, "limit"),
        ({"json_schema": {BETWEEN_TAGS: "<a>"}}, "closing tag"),
        ({"json_schema": "{broken"}, "JSON object"),
        ({"json_schema": [1]}, "JSON object"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": r"(a)\1"}, "backreference"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"regex": 3}, "string"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(twin, settings, complaint):
    with pytest.raises(RequestError, match=complaint):
        twin.check("Hi", Sampling(**settings))


def allowed(constraint, size=VOCAB):
    logits = np.zeros(size, np.float32)
    constraint.mask(logits)
    return set(np.flatnonzero(logits == 0))


@pytest.mark.parametrize("size", [VOCAB, VOCAB + 20])
def test_a_stop_token_comes_only_at_a_possible_end(twin, size):
    x, comma = twin.tokenizer.encode("x,", False)
    constraint = Grammars(twin.tokenizer, size, [EOS, comma]).start(regex="[x,]{1,3}")
    assert allowed(constraint, size) == {x}
    constraint.accept(x)
    assert allowed(constraint, size) == {x, comma, EOS} and not constraint.finished


def test_a_sentencepiece_vocabulary_spells_exactly_the_regex():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581", "a", "\u2581a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
    constraint = Grammars(wrap_tokenizer(backend), len(pieces), []).start(regex="a a日")
    ids = []
    while not constraint.finished:
        ids.append(int(max(allowed(constraint, len(pieces)))))
        constraint.accept(ids[-1])
    assert backend.decode(ids) == "a a日"


def test_a_vocabulary_of_another_kind_is_refused():
    pieces = ["[UNK]", "Un", "##question", "##ably"]
    backend = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    with pytest.raises(UnsupportedError, match="byte-level"):
        Grammars(wrap_tokenizer(backend), len(pieces), []).start(regex="a")


@pytest.mark.parametrize("added", [[], ["<call>", "</call>", "<think>"]])
@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("only words", True),
        ("<think>so <call>\n[1]\n</call> and <call>[]</call>.", True),
        ('<call>["one"]</call>', False),
        ("<call>[1]", False),
    ],
)
def test_a_schema_between_tags_leaves_the_other_text_free(tiny_llama, added, text, valid):
    backend = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    backend.add_tokens(added)
    size = backend.get_vocab_size()
    schema = {"type": "array", "items": {"type": "integer"}, BETWEEN_TAGS: ["<call>", "</call>"]}
    constraint = Grammars(wrap_tokenizer(backend), size, [EOS]).start(schema)

    def takes(token):
        return token in allowed(constraint, size) and not constraint.accept(token)

    assert all(map(takes, [*backend.encode(text, add_special_tokens=False).ids, EOS])) == valid


def test_a_missing_library_is_named_with_its_extra(twin, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(UnsupportedError, match=r"qiln\[structured\]"):
        Grammars(twin.tokenizer, VOCAB, [EOS]).start(regex="a")
