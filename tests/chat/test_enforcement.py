import json
from dataclasses import astuple

import jsonschema
import pytest

from qiln import Sampling
from qiln.chat import Chat, ToolCall
from qiln.chat.syntaxes import NAMES, syntax_named
from qiln.errors import RequestError
from tests.support.scripted import Reciter

ASK = [{"role": "user", "content": "Hi"}]
PLAIN = "{% for m in messages %}{{ m.content }}\n{% endfor %}{{ tools | length if tools }}"
OPENING = PLAIN + "{{ '<think></think>' if enable_thinking is false else '<think>\n' }}"
SPECIAL = [
    *("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|python_tag|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<|eom|>", "<|open|>", "<|close|>", "<|sep|>", "\uff5cDSML\uff5c", "<|tool_call_begin|>"),
    *("<|tool_calls_section_begin|>", "<\uff5ctool\u2581sep\uff5c>", "</arg_value>"),
]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SHORT = {"type": "string", "maxLength": 3}
POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}, "tag": SHORT},
    "required": ["x"],
    "additionalProperties": False,
}
PARAMETERS = {
    "type": "object",
    "$defs": {"point": POINT},
    "properties": {
        "unit": {"enum": ["C", "F", 3]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$|^x/y$"},
        "note": {"anyOf": [SHORT, {"type": "null"}]},
        "day": {"type": "string", "format": "date"},
        "path": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
        "on": {"type": "boolean"},
    },
    "required": ["unit", "code", "path"],
    "additionalProperties": False,
}
STRICT = [{"name": "f", "strict": True, "parameters": PARAMETERS}, {"name": "f2", "strict": True}]
SOUND = ToolCall("f", {"unit": "C", "code": "AB", "path": [{"x": 1}]})
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


@pytest.fixture(scope="module", params=["tokens", "spelt out"])
def model(request, tmp_path_factory):
    """Markers are tokens of their own in some vocabularies, and plain text in others."""
    tokens = {"special": SPECIAL, "added": ADDED} if request.param == "tokens" else {}
    shown = "{# </think> [/THINK] <channel|> <|end|> <|eom|> #}"
    reciter = Reciter(tmp_path_factory.mktemp("model"), PLAIN + shown, **tokens)
    with reciter.llm:
        yield reciter


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    reciter = Reciter(tmp_path_factory.mktemp("thinker"), OPENING, added=ADDED)
    with reciter.llm:
        yield reciter


def after_reasoning(name, thought, answer):
    opener, closer, resume = astuple(syntax_named(name).reasonings[0])
    return opener + thought + closer + resume + answer


@pytest.mark.parametrize("name", NAMES)
def test_a_required_call_fits_its_schema_whatever_the_model_says(model, name):
    samplings = [Sampling(temperature=1.5, seed=seed, max_tokens=400) for seed in range(4)]
    chat = Chat(ASK, STRICT[:1], "required", format=name, reasoning_effort="none")
    for result in model.say(None).generate([chat] * 4, samplings):
        assert (result.finish_reason, result.content) == ("stop", ""), result.text
        (call,) = result.tool_calls
        jsonschema.validate(call.arguments, PARAMETERS, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("name", NAMES)
def test_the_models_own_reasoning_and_sound_call_pass_unchanged(model, name, choice):
    syntax = syntax_named(name)
    thought = "Not " + ("f" if name == "gpt-oss" else syntax.write([ToolCall("f", {"unit": "K"})]))
    text = after_reasoning(name, thought, syntax.write([SOUND]))
    options = {"tools": STRICT, "tool_choice": choice, "format": name}
    result = model.say(text).chat(ASK, Sampling(max_tokens=400), **options)
    assert (result.reasoning, result.content, result.tool_calls) == (thought, "", [SOUND])
    assert result.token_ids == model.tokenizer.encode(text, False)


@pytest.mark.parametrize("name", NAMES)
def test_a_strict_tool_is_held_to_its_schema_where_the_model_chooses_to_call(model, name):
    text = syntax_named(name).write([ToolCall("f", {**SOUND.arguments, "code": "a1"})])
    result = model.say(text).chat(ASK, Sampling(max_tokens=250), tools=STRICT, format=name)
    jsonschema.validate(result.tool_calls[0].arguments, PARAMETERS)


@pytest.mark.parametrize(("name", "index"), [("deepseek", 2), ("deepseek", 3), ("kimi", 0)])
def test_other_dialects_pass_a_sound_call_and_mend_an_unsound_one(model, monkeypatch, name, index):
    dialect = syntax_named(name).family[index]
    monkeypatch.setattr(syntax_named(name), "dialect_for", lambda template: dialect)
    for choice in ("auto", "required"):
        options = {"tools": STRICT, "tool_choice": choice, "format": name}
        for code in ("AB", "a1"):
            sent = ToolCall("f", {"unit": 3, "code": code, "note": "</", "path": [{"x": 1}]})
            result = model.say(dialect.write([sent])).chat(ASK, Sampling(max_tokens=600), **options)
            jsonschema.validate(result.tool_calls[0].arguments, PARAMETERS)
            assert (result.tool_calls == [sent]) == (code == "AB")


@pytest.mark.parametrize("name", ["qwen3-hermes", "qwen3-xml", "gemma4", "lfm2"])
def test_a_loose_tool_is_enforced_as_far_as_it_can_be_and_a_strict_one_refused(model, name):
    for awkward in (
        {"type": "object", "propertyNames": {"type": "string"}},
        {"type": "array", "uniqueItems": True},
        {"type": "string", "format": "path"},
        {"type": "string", "pattern": "^(?!x)"},
    ):
        schema = {"properties": {"n": DIGIT, "odd": awkward}, "required": ["n"]}
        tools = [{"name": "odd_one", "parameters": {**schema, "additionalProperties": False}}]
        text = syntax_named(name).write([ToolCall("odd_one", {"n": 77})])
        options = {"tool_choice": "required", "format": name}
        result = model.say(text).chat(ASK, Sampling(max_tokens=150), tools=tools, **options)
        assert "77" not in result.text and "7" in result.text
        with pytest.raises(RequestError, match="tool 'odd_one' cannot be enforced"):
            model.llm.check(Chat(ASK, [{**tools[0], "strict": True}], **options))


@pytest.mark.parametrize("name", ["qwen3-hermes", "gemma4", "gpt-oss", "mistral", "muse-glimmer"])
def test_a_format_governs_only_the_answer(model, name):
    headers = {"gpt-oss": "<|channel|>final<|message|>", "muse-glimmer": " to=user<|message|>"}
    header = headers.get(name, "")
    text = after_reasoning(name, "Well, {x}.", header + "Seven")
    result = model.say(text).chat(ASK, Sampling(json_schema=DIGIT, max_tokens=200), format=name)
    assert result.reasoning == "Well, {x}." and json.loads(result.content) in range(10)
    result = model.say(text).chat(ASK, Sampling(choices=["Seven", "Six"]), format=name)
    assert result.content == "Seven"


def test_a_marker_within_a_formatted_answer_is_text(model):
    text = json.dumps('<tool_call>{"name": "f2"}</tool_call>')
    result = model.say(text).chat(ASK, Sampling(json_schema={"type": "string"}), tools=STRICT)
    assert (result.content, result.tool_calls) == (text, [])


def test_reasoning_that_the_template_opened_comes_before_the_schema(thinker):
    result = thinker.say("So.\n</think>\n\n7").chat(ASK, Sampling(json_schema=DIGIT))
    assert (result.reasoning, result.content, result.text) == ("So.", "7", "So.\n</think>\n\n7")


@pytest.mark.parametrize(("budget", "reasoning"), [(0, None), (3, "123")])
def test_a_budget_ends_the_reasoning(thinker, budget, reasoning):
    sampling = Sampling(reasoning_budget=budget, max_tokens=6)
    result = thinker.say("123456789").chat(ASK, sampling)
    assert (result.reasoning, result.content) == (reasoning, "123456"[budget + 1 :])
    with pytest.raises(RequestError, match="needs a conversation"):
        thinker.llm.check("Hi", sampling)


@pytest.mark.parametrize("name", ["qwen3-hermes", "gpt-oss", "muse-glimmer"])
def test_reasoning_is_switched_off_even_where_the_template_has_no_switch(model, name):
    text = after_reasoning(name, "123456789", "")
    result = model.say(text).chat(
        ASK, Sampling(max_tokens=60), format=name, reasoning_effort="none"
    )
    assert result.reasoning is None


def test_a_stop_string_ends_the_answer_but_neither_reasoning_nor_a_call(thinker):
    call = syntax_named("qwen3-hermes").write([SOUND])
    llm = thinker.say(f"a: b\n</think>\n\n{call} So: more")
    pieces = list(llm.stream(Chat(ASK, STRICT), Sampling(stop=[":", "\n"])))
    result = pieces[-1].result
    assert (result.reasoning, result.tool_calls, result.content) == ("a: b", [SOUND], "So")
    assert "".join(piece.text for piece in pieces) == result.text
    assert thinker.say("a</think>b").chat(ASK, Sampling(stop="</think>")).text == "a"
