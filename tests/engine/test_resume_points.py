"""The prefix cache on windowed and recurrent layers."""

import random

import pytest

from qiln import Sampling
from tests.support.fake_runner import FakeRunner, noise, reciting

PAGE = 32
ROOMY = {"page_size": PAGE, "ctx_len": 8192, "page_count": 512, "max_tokens": 256}
WINDOWED = {"window": 100, "window_page_count": 512}
RECURRENT = {"state_slots": 64}
FEW = Sampling(max_tokens=3)

each_kind = pytest.mark.parametrize(
    "layers", [WINDOWED, RECURRENT, WINDOWED | RECURRENT], ids=["windowed", "recurrent", "hybrid"]
)


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def touched(llm, kind):
    return next(each for each in llm._batcher.memory.kinds if each.kind == kind).slots.touched


def read(llm, prompt, sampling=FEW):
    """The result, and how many tokens of the prompt had to be run."""
    (result,) = llm.generate([prompt], sampling)
    assert result.token_ids[0] == llm.runner.model(prompt, None).argmax()
    return result, len(prompt) - result.cached_tokens


@each_kind
@pytest.mark.parametrize("keeps_thinking", [False, True])
def test_a_next_turn_reads_only_the_new_text_and_the_last_reply(make_llm, layers, keeps_thinking):
    llm = make_llm(FakeRunner(**ROOMY, **layers))
    opening, history, shown = [280, 281, 282], text("system", 300), []
    for turn in range(8):
        question = text(turn, 11 + 9 * turn)
        result, count = read(llm, history + question + opening, Sampling(max_tokens=70))
        assert not turn or count <= len(question) + (0 if keeps_thinking else len(shown)) + 64
        shown = opening + result.token_ids if keeps_thinking else result.token_ids[20:]
        history += question + shown


@each_kind
def test_prompts_that_branch_resume_near_the_branch_and_then_at_it(make_llm, layers):
    llm, system = make_llm(FakeRunner(**ROOMY, **layers)), text("system", 3200)
    counts = [read(llm, system + text(seed, 150))[1] for seed in range(3)]
    assert counts[0] == 3350 and 150 < counts[1] < 600 and counts[2] == 150


@each_kind
def test_choices_of_one_prompt_read_it_once(make_llm, layers):
    llm = make_llm(runner := FakeRunner(**ROOMY, **layers))
    for generation in llm.submit_all([text(0, 3000)], FEW, n=6):
        generation.result()
    assert sum(map(sum, runner.steps)) < 3000 + 6 * 3 * PAGE


@each_kind
def test_a_cancelled_prompt_resumes_where_it_stopped(make_llm, layers):
    llm = make_llm(runner := FakeRunner(**ROOMY, **layers))
    runner.hold()
    generation = llm.submit(prompt := text(0, 5000), FEW)
    runner.allow(2)
    for _ in range(3):
        runner.await_step()
    generation.cancel()
    runner.allow()
    assert generation.result().finish_reason == "cancelled"
    assert read(llm, prompt)[0].cached_tokens == 3 * 256


def test_a_long_sequence_touches_few_window_pages_and_states(make_llm):
    llm = make_llm(FakeRunner(**ROOMY, **WINDOWED, **RECURRENT))
    read(llm, text(0, 6000), Sampling(max_tokens=100))
    assert touched(llm, "window_page") <= 3 * 4 + 8 + 1 and touched(llm, "state") <= 6


def test_snapshots_do_not_grow_to_the_whole_budget(make_llm):
    llm = make_llm(FakeRunner(**ROOMY, state_slots=1000))
    for seed in range(60):
        read(llm, text(seed, 100))
    assert 16 <= touched(llm, "state") <= 20


@each_kind
def test_logits_cover_every_position(make_llm, layers):
    llm, prompt = make_llm(FakeRunner(**ROOMY, **layers)), text(0, 300)
    read(llm, prompt)
    rows = [noise(prompt[: n + 1], None).tolist() for n in range(300)]
    assert llm.logits(prompt).tolist() == rows


def test_lookup_saves_steps_on_recurrent_layers_too(make_llm):
    original = random.Random(0).sample(range(256), 100)
    edited = [*original[:40], 280, 281, *original[45:]]
    runner = FakeRunner(reciting(original + edited), **ROOMY, **RECURRENT)
    llm = make_llm(runner, speculate="lookup")
    assert read(llm, original, Sampling(max_tokens=len(edited)))[0].token_ids == edited
    assert len(runner.steps) < 30 and llm.stats().drafted_tokens > llm.stats().accepted_tokens > 70
