"""The fixtures of the `canitoolcall` package, judged by its own checks."""

import json
from functools import cache

import pytest
from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from qiln.chat import parse_reply

FORMATS = ("qwen3-hermes", "qwen3-xml", "gemma4", "gpt-oss", "llama", "mistral")
FORMATS += ("deepseek", "glm", "kimi")
MISSES = {
    # The model never closes its reasoning. A call in there may be one that it quotes and rejects.
    "qwen3-xml/llamacpp-q35-call-inside-think",
}


@cache
def fixtures_of(name):
    return [fixture for fixture in load_fixtures() if fixture.family == name]


@cache
def usual_prompts():
    models = (model for family in load_families().values() for model in family.reference_models)
    return {model.repo: model.default_generation_prompt for model in models}


def parsed(fixture, pieces):
    prompt = fixture.generation_prompt or usual_prompts().get(fixture.models[0]) or ""
    reply = parse_reply(pieces, fixture.family, fixture.tools, prompt)
    calls = tuple(ParsedToolCall(c.name, json.dumps(c.arguments)) for c in reply.tool_calls)
    return ParseResult(content=reply.content, reasoning_content=reply.reasoning, tool_calls=calls)


@pytest.mark.parametrize("name", FORMATS)
def test_every_fixture_whole_and_a_character_at_a_time(name):
    family = load_families()[name]
    fixtures = fixtures_of(name)
    failed, soft = {}, []
    for fixture in fixtures:
        whole = parsed(fixture, fixture.raw_output)
        assert parsed(fixture, list(fixture.raw_output)) == whole, fixture.id
        rows = run_checks(fixture, family, Observation(nonstream=whole, streams={}))
        if case_status(rows) is Status.SOFT_PASS:
            soft.append(fixture.id)
        elif case_status(rows) is not Status.PASS:
            failed[fixture.id] = [row.detail for row in rows if row.detail]
    print(f"{name}: {len(fixtures) - len(failed)} of {len(fixtures)}; white space differs: {soft}")
    assert len(fixtures) > 25
    assert failed.keys() == {miss for miss in MISSES if miss.startswith(f"{name}/")}, failed


@pytest.mark.parametrize("longest", [90, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMATS)
def test_no_cut_gives_a_call_that_the_whole_reply_lacks(name, longest):
    for fixture in fixtures_of(name):
        if len(text := fixture.raw_output) < longest:
            whole = parsed(fixture, text)
            for cut in range(len(text)):
                assert parsed(fixture, [text[:cut], text[cut:]]) == whole, (fixture.id, cut)
                calls = parsed(fixture, text[:cut]).tool_calls
                assert calls == whole.tool_calls[: len(calls)], (fixture.id, cut)
