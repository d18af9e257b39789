import json

import jsonschema
import pytest

from qiln.chat.conversation import Chat, prepare_turn
from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer
from tests.support.checkpoints import EOS, VOCAB
from tests.support.fake_runner import FakeRunner, fake_llm, noise
from tests.support.serving import server_thread

ASK = [{"role": "user", "content": "Hi"}]
PARAMETERS = {
    "f": {
        "$defs": {"unit": {"enum": ["C", "F"]}},
        "properties": {"u": {"$ref": "#/$defs/unit"}},
        "required": ["u"],
        "additionalProperties": False,
    },
    "g": {
        "$defs": {"unit": {"type": "boolean"}},
        "properties": {"u": {"$ref": "#/$defs/unit"}},
        "required": ["u"],
        "additionalProperties": False,
    },
}
CALL = '<tool_call>\n{"name": "f", "arguments": {"u": "C"}}\n</tool_call>'


def tools(**more):
    functions = [{"name": name, "parameters": p, **more} for name, p in PARAMETERS.items()]
    return [{"type": "function", "function": function} for function in functions]


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


@pytest.fixture(scope="module")
def scripted(tiny_llama):
    """Asks a model that says the given text wherever it is allowed to, and then stops."""
    tokenizer, script = load_tokenizer(tiny_llama), {}

    def model(history, adapter):
        logits = noise(history, adapter, VOCAB)
        place = len(history) - script.setdefault("start", len(history))
        logits[script["ids"][min(place, len(script["ids"]) - 1)]] = 50
        return logits

    runner = FakeRunner(model, ctx_len=1024, max_tokens=1024, page_count=512)
    with server_thread(fake_llm(tiny_llama, runner, stop_ids=(EOS,))) as server:

        def ask(text, stream=False, **fields):
            script.clear()
            script["ids"] = [*tokenizer.encode(text, False), EOS]
            fields = {
                "model": "fake",
                "messages": ASK,
                "temperature": 0,
                "tools": tools(),
                **fields,
            }
            if not stream:
                return server.client.chat.completions.create(**fields).choices[0]
            with server.client.chat.completions.stream(**fields) as events:
                return events.get_final_completion().choices[0]

        yield ask


@pytest.mark.parametrize("stream", [False, True])
def test_calls_are_read_back_from_their_tags(scripted, stream):
    other = CALL.replace('"f"', '"g"').replace('"C"', "true")
    choice = scripted(f"1 < 2, so:\n{CALL}\n{other}\n", stream)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "1 < 2, so:")
    assert calls_of(choice.message) == [("f", {"u": "C"}), ("g", {"u": True})]
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_parallel_calls_can_be_switched_off(scripted):
    message = scripted(CALL * 2, parallel_tool_calls=False).message
    assert (message.content, calls_of(message)) == (None, [("f", {"u": "C"})])


def test_tool_choice_none_gives_only_text(scripted):
    choice = scripted(CALL, tool_choice="none")
    assert (choice.finish_reason, choice.message.content) == ("stop", CALL)


def test_a_strict_tool_is_enforced_where_the_model_chooses_to_call(scripted):
    wrong = "Well. " + CALL.replace('"C"', '"K"')
    assert calls_of(scripted(wrong).message) == [("f", {"u": "K"})]
    message = scripted(wrong, tools=tools(strict=True)).message
    assert message.content == "Well."
    assert calls_of(message) in ([("f", {"u": "C"})], [("f", {"u": "F"})])
    assert scripted("No call.", tools=tools(strict=True)).message.content == "No call."


def test_with_a_response_format_a_reply_is_either_that_or_a_call(scripted):
    wanted = {"type": "json_schema", "json_schema": {"name": "r", "schema": PARAMETERS["g"]}}
    assert scripted('{"u": true}', response_format=wanted).message.content == '{"u": true}'
    message = scripted(CALL, response_format=wanted).message
    assert calls_of(message) == [("f", {"u": "C"})]


@pytest.mark.parametrize(
    ("fields", "names", "most"),
    [
        ({"tool_choice": "required"}, {"f", "g"}, 1),
        ({"tool_choice": "required", "parallel_tool_calls": True}, {"f", "g"}, 9),
        ({"tool_choice": {"type": "function", "function": {"name": "g"}}}, {"g"}, 1),
    ],
)
def test_a_required_or_named_tool_is_enforced_by_its_schema(scripted, fields, names, most):
    calls = []
    for seed in range(10):
        choice = scripted("", seed=seed, temperature=2, max_tokens=300, **fields)
        if choice.finish_reason != "length":
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            assert 1 <= len(choice.message.tool_calls) <= most
            calls += calls_of(choice.message)
    assert {name for name, _ in calls} == names
    for name, arguments in calls:
        jsonschema.validate(arguments, {"type": "object", **PARAMETERS[name]})


def prompt_for(tokenizer):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"u": "C"}'}}
    messages = [
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "21 degrees"},
    ]
    return prepare_turn(Chat(messages, tools()), tokenizer).prompt


def test_tools_and_earlier_calls_go_to_a_template_that_knows_them(tiny_llama):
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for m in messages %}{{ m.role }}={{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments.u }}){% endfor %};{% endfor %}"
    )
    tokenizer = Tokenizer(load_tokenizer(tiny_llama).backend, {}, {"default": template})
    assert prompt_for(tokenizer) == "f;g;user=Hi;assistant=f(C);tool=21 degrees;"


def test_a_template_that_knows_no_tools_gets_them_as_text(tiny_llama):
    prompt = prompt_for(load_tokenizer(tiny_llama))
    assert prompt.startswith("<s>system: You can call") and json.dumps(PARAMETERS["g"]) in prompt
    assert f"assistant: {CALL}\nuser: <tool_response>\n21 degrees\n" in prompt
