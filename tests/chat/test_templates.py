"""Published chat templates, as the `trl` package ships them, against transformers' rendering."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from qiln import Sampling
from qiln.chat import Chat, ToolCall, parse_reply
from qiln.chat.conversation import EFFORTS, prepare_turn
from qiln.errors import RequestError
from qiln.tokenizer.tokenizer import Tokenizer
from tests.support.scripted import WEATHER, Reciter

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
# These have a place for tools, calls and results.
WITH_TOOLS = {
    "gemma4": "gemma4",
    "deepseekv4_1_flash": "deepseek",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "gptoss": "gpt-oss",
    "muse_glimmer": "muse-glimmer",
    "lfm2_2_5_v2": "lfm2",
    "llama3_1": "llama",
    "llama3_2": "llama",
    "mistral_medium_3_5": "mistral",
    "nemotron_3_nano": "qwen3-xml",
    "olmo3_instruct": "olmo3",
    "qwen2_5": "qwen3-hermes",
    "qwen3": "qwen3-hermes",
    "qwen3_thinking_2507": "qwen3-hermes",
    "qwen3_coder": "qwen3-xml",
    "qwen3_5_think": "qwen3-xml",
    "qwen3_8": "qwen3-xml",
}
WITHOUT = [
    "gemma",
    "gemma3",
    "lfm2",
    "llama3",
    "mistral",
    "phi3",
    "phi4_mini",
    "smollm2",
    "smolvlm",
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
FUNCTION = {"name": "get_weather", "description": "Says how it is.", "parameters": WEATHER}
TOOLS = [{"type": "function", "function": FUNCTION}]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]


def exchange(*cities, prefix="00000000"):
    ids = [f"{prefix}{n}" for n in range(len(cities))]
    functions = [{"name": "get_weather", "arguments": {"city": city}} for city in cities]
    calls = [
        {"id": i, "type": "function", "function": f} for i, f in zip(ids, functions, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": i, "content": f"result{i[-1]}"} for i in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    reciter = Reciter(tmp_path_factory.mktemp("tokens"), "")
    reciter.llm.close()
    return reciter.tokenizer.backend


def source(name):
    return (PUBLISHED / f"{name}.jinja").read_text(encoding="utf-8")


def turn_for(backend, templates, messages, **options):
    templates = templates if isinstance(templates, dict) else {"default": source(templates)}
    return prepare_turn(Chat(messages, **options), Tokenizer(backend, TOKENS, templates))


def transformers_prompt(template, messages, tools=None, **options):
    options = {"add_generation_prompt": True, **TOKENS, **options}
    return render_jinja_template([messages], tools, chat_template=template, **options)[0][0]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_tool_conversation_gives_transformers_prompt(backend, name):
    answered = [{"role": "assistant", "content": "Sunny."}, {"role": "user", "content": "Thanks"}]
    for later in ([], exchange("Paris"), exchange("Paris") + answered):
        turn = turn_for(backend, name, OPENING + later, tools=TOOLS)
        assert turn.prompt == transformers_prompt(source(name), OPENING + later, TOOLS)
        assert turn.syntax.name == WITH_TOOLS[name]


@pytest.mark.parametrize("name", [*WITH_TOOLS, *WITHOUT])
def test_nothing_that_an_agent_sends_is_refused_or_lost(backend, name):
    bare = [{"type": "function", "function": {"name": "get_weather"}}]
    late = [{"role": "assistant", "content": "Hm."}, {"role": "developer", "content": "Reminder"}]
    messages = [*OPENING, *exchange("Paris", "Oslo", prefix="call_")]
    prompt = turn_for(backend, name, messages, tools=bare).prompt
    for text in ("Be brief.", "Weather?", "Paris", "Oslo", "result0", "result1"):
        assert text in prompt
    assert prompt.count("get_weather") >= 3
    messages += [*late, {"role": "user", "content": "Again"}]
    assert "Reminder" in turn_for(backend, name, messages, tools=bare).prompt


@pytest.mark.parametrize("name", [*WITH_TOOLS, *WITHOUT])
def test_the_next_turn_hits_the_prefix_cache(tmp_path, name):
    opening = [{"role": "system", "content": "Be brief. " * 30}, OPENING[1]]
    with Reciter(tmp_path, source(name).replace("eos_token", "'</s>'")).llm as llm:
        first = llm.chat(opening, Sampling(max_tokens=1), tools=TOOLS)
        second = llm.chat(opening + exchange("Paris"), Sampling(max_tokens=1), tools=TOOLS)
    assert second.cached_tokens > first.prompt_tokens - 2 * llm.limits.page_size > 200


def test_a_separate_template_for_tools_gets_results_in_their_own_role(backend):
    templates = {"default": source("smollm2"), "tool_use": source("qwen2_5")}
    messages = OPENING + exchange("Paris", "Oslo")
    want = transformers_prompt(templates["tool_use"], messages, TOOLS)
    assert turn_for(backend, templates, messages, tools=TOOLS).prompt == want


@pytest.mark.parametrize("name", ["gemma3", "gptoss", "llama3_1", "qwen3", "smollm2"])
def test_a_final_message_is_continued_as_transformers_does(backend, name):
    messages = [*OPENING, {"role": "assistant", "content": "It is"}]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    want = transformers_prompt(source(name), messages, **options)
    assert turn_for(backend, name, messages, continue_final_message=True).prompt == want


def test_an_effort_reaches_the_template_under_its_own_name(backend):
    assert "Reasoning: high" in turn_for(backend, "gptoss", OPENING, reasoning_effort="max").prompt
    assert turn_for(backend, "qwen3_5_think", OPENING).opened
    assert not turn_for(backend, "qwen3_5_think", OPENING, reasoning_effort="none").opened


@pytest.mark.parametrize(
    ("name", "variable", "wanted"),
    [
        ("qwen3_8", "reasoning_effort", "- low low medium xhigh xhigh xhigh"),
        ("mistral_medium_3_5", "reasoning_effort", "none high high high high high high"),
        ("gptoss", "reasoning_effort", "low low low medium high high high"),
        ("glm5_3", "reasoning_effort", "low low low high high max max"),
        ("muse_glimmer", "reasoning_strength", "low low low medium high high high"),
    ],
)
def test_an_effort_is_passed_as_it_is_or_as_the_nearest(backend, name, variable, wanted):
    for effort, level in zip(EFFORTS, wanted.split(), strict=True):
        variables = {"enable_thinking": False} if level == "-" else {variable: level}
        want = transformers_prompt(source(name), OPENING, **variables)
        assert turn_for(backend, name, OPENING, reasoning_effort=effort).prompt == want, effort


@pytest.mark.parametrize(
    "name", [*WITH_TOOLS, *WITHOUT, "mistral_nemo", "mistral_7b_v0_3", "mistral_v3"]
)
def test_turns_in_any_order_give_a_prompt_with_every_text(backend, name):
    for roles in (
        "user call user",
        "user system call system",
        "system user assistant call user call",
        "system assistant user silent user",
    ):
        messages = []
        for n, role in enumerate(roles.split()):
            said = [{"role": role, "content": f"W{n}"}]
            silent = [{"role": "assistant", "content": ""}]
            messages += {"call": exchange("Paris"), "silent": silent}.get(role, said)
        prompt = turn_for(backend, name, messages, tools=TOOLS).prompt
        assert all(message["content"] in prompt for message in messages), roles


def test_parts_are_text_and_a_sound_is_refused_by_name(backend):
    parts = [{"type": "text", "text": "One", "cache_control": {}}, {"type": "text", "text": "two"}]
    assert "One\ntwo<" in turn_for(backend, "qwen3", [{"role": "user", "content": parts}]).prompt
    with pytest.raises(RequestError, match="'input_audio'; text and pictures"):
        turn_for(backend, "gemma3", [{"role": "user", "content": [{"type": "input_audio"}]}])


LISTING = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}CALLS<|end|>{% endfor %}"
WRITTEN = (
    "{% for c in m.tool_calls %}"
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}"
)
ASKED = """{% if tools %}Reply with {"name": <tool>, "parameters": <values>}.{% endif %}"""


@pytest.mark.parametrize(
    ("template", "want"),
    [
        (LISTING + TURNS.replace("CALLS", WRITTEN), "llama"),
        ("{# unlike <tool_call> #}" + LISTING + TURNS.replace("CALLS", WRITTEN), "llama"),
        (ASKED + LISTING + TURNS, "llama"),
        (LISTING + TURNS, "qwen3-hermes"),
        (source("qwen3_coder").replace("<parameter=", "<para' + 'meter="), "qwen3-xml"),
        (source("olmo3_think"), "olmo3"),
        (source("lfm2"), "lfm2"),
    ],
    ids=range(7),
)
def test_the_syntax_is_what_the_template_renders(backend, template, want):
    assert turn_for(backend, {"default": template}, OPENING, tools=TOOLS).syntax.name == want


def test_calls_that_no_parser_reads_get_a_warning(backend, capsys):
    written = (
        "{% for c in m.tool_calls %}{{ c.function.name }} of {{ c.function.arguments }}{% endfor %}"
    )
    turn_for(backend, {"default": LISTING + TURNS.replace("CALLS", written)}, OPENING, tools=TOOLS)
    assert "cannot read" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["deepseekv3", "deepseekv3_v4", "deepseekv4_1_flash", "glm4_7", "muse_glimmer"]
)
def test_calls_are_written_and_enforced_in_the_templates_own_dialect(backend, name):
    turn = turn_for(backend, name, OPENING + exchange("Paris"), tools=TOOLS)
    asking, result = exchange("Paris")
    if name.startswith("deepseekv3"):
        asking["tool_calls"][0]["function"]["arguments"] = '{"city": "Paris"}'
    own = transformers_prompt(source(name), [*OPENING, asking, result], TOOLS)
    written = turn.syntax.write([ToolCall("get_weather", {"city": "Paris"})])
    assert written in own and turn.prompt.endswith(own[own.index(written) :])


def test_a_template_that_writes_only_ids_gets_the_names_in_them(backend):
    calls = (
        "{% for c in m.tool_calls %}<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
        "<|tool_calls_section_end|>{% endfor %}{{ m.tool_call_id }}"
    )
    template = {"default": LISTING + TURNS.replace("CALLS", calls)}
    turn = turn_for(backend, template, OPENING + exchange("Paris") * 2, tools=TOOLS)
    assert turn.syntax.name == "kimi"
    assert [turn.prompt.count(f"functions.get_weather:{n}") for n in range(3)] == [2, 2, 0]


def test_a_plain_chat_renders_once(backend, monkeypatch):
    from qiln.chat import prompts

    rendered, render = [], prompts.render
    monkeypatch.setattr(prompts, "render", lambda *given: rendered.append(1) or render(*given))
    turn_for(backend, {"default": source("llama3_1") + "{# new #}"}, OPENING)
    assert rendered == [1]


NO_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize("name", [*WITH_TOOLS, *WITHOUT, "deepseek_r1_distill", None])
def test_no_text_of_a_conversation_is_lost(backend, name):
    templates = name or {"default": NO_SYSTEM}
    for roles in (
        "system user",
        "system developer system user",
        "system user assistant developer user assistant system user",
    ):
        messages = [{"role": role, "content": f"W{n}"} for n, role in enumerate(roles.split())]
        prompt = turn_for(backend, templates, messages).prompt
        assert all(message["content"] in prompt for message in messages)
        places = [prompt.index(m["content"]) for m in messages if m["role"][0] in "sd"]
        assert places == sorted(places)
    asking, result = exchange("Paris")
    messages = [*OPENING, {**asking, "content": "I will look."}, result]
    assert "I will look." in turn_for(backend, templates, messages, tools=TOOLS).prompt


@pytest.mark.parametrize(
    ("kind", "want"),
    [("number", {}), (["integer", "null"], {"x": None}), ("array", {}), ("string", {"x": ""})],
)
@pytest.mark.parametrize("nothing", ["", "\n", "\n\n"])
def test_an_empty_xml_tag_is_no_value_unless_a_text_fits(kind, want, nothing):
    tools = [{"name": "f", "parameters": {"properties": {"x": {"type": kind}, "y": {}}}}]
    tags = f"<parameter=x>{nothing}</parameter>\n<parameter=y>\n1\n</parameter>\n"
    reply = parse_reply(f"<tool_call>\n<function=f>\n{tags}</function>", "qwen3-xml", tools)
    assert reply.tool_calls[0].arguments == {**want, "y": 1}


def test_rendering_is_bounded_in_size_and_time(backend, monkeypatch):
    deep = [0] * 1000
    for _ in range(100):
        deep = [deep]
    tools = [{"name": "f", "parameters": {"examples": deep}}]
    with pytest.raises(RequestError, match="depth of nesting"):
        turn_for(backend, "llama3_1", OPENING, tools=tools)
    monkeypatch.setattr("qiln.chat.template._MOST_SECONDS", 0)
    with pytest.raises(RequestError, match="for these 200 messages; send fewer"):
        turn_for(backend, "gemma4", OPENING[1:] * 200)
