import random

import pytest

from qiln import Sampling
from qiln.engine import batcher as batching
from qiln.engine.batcher import Batcher
from qiln.engine.requests.request import Request
from qiln.engine.speculation.draft import ModelDrafter
from qiln.engine.speculation.lookup import LookupDrafter
from qiln.engine.speculation.speculator import Drafter, Speculator, choose_lengths
from qiln.engine.speculation.step_cost import StepCost
from qiln.errors import OptionError
from qiln.prompt import Prompt
from tests.support.checkpoints import EOS, VOCAB
from tests.support.fake_runner import HYBRID, FakeRunner, noise, reciting

LONG = {"ctx_len": 256, "max_tokens": 64}
TEXT = random.Random(0).sample(range(256), 100)


def test_lookup_rewrites_a_text_in_few_steps(make_llm):
    edited = [*TEXT[:40], 280, 281, *TEXT[45:]]
    runner = FakeRunner(reciting([*TEXT, *edited, EOS, *TEXT]), **LONG)
    llm = make_llm(runner, stop_ids=(EOS,), speculate="lookup")
    pieces = list(llm.stream(TEXT))
    assert [token for piece in pieces for token in piece.token_ids] == edited
    assert pieces[-1].finish_reason == "stop" and len(runner.steps) < 30
    assert llm.stats().accepted_tokens > 70


def test_a_stop_string_or_the_length_cuts_an_accepted_draft_short(make_llm, tokenizer):
    line = tokenizer.encode("one two three four. ", add_special=False)
    llm = make_llm(FakeRunner(reciting(line), **LONG), speculate="lookup")
    stopped, capped = llm.generate([line * 3] * 2, [Sampling(stop="three"), Sampling(max_tokens=7)])
    assert (stopped.text, capped.token_ids) == ("one two ", line[:7])
    assert llm.stats().accepted_tokens > 4


def test_lookup_backs_off_where_nothing_repeats(make_llm):
    llm = make_llm(FakeRunner(**LONG), speculate="lookup")
    llm.generate([TEXT])
    assert llm.stats().drafted_tokens < 0.2 * llm.stats().generated_tokens


def test_recurrent_layers_do_not_run_a_known_token_again_after_a_wrong_guess(make_llm, monkeypatch):
    monkeypatch.setattr(LookupDrafter, "chances", lambda self, request, most: [1.0] * min(most, 1))
    monkeypatch.setattr(LookupDrafter, "guess", lambda self, n: {request: [299] for request in n})
    runner = FakeRunner(reciting(TEXT), **HYBRID)
    make_llm(runner, speculate="lookup", prefix_cache=False).generate(
        [[1]], Sampling(max_tokens=20)
    )
    assert runner.steps.count([2]) > 15 and max(runner.steps) == [2]


def run_with_draft(draft_model, sampling, prompt=(1, 2, 3)):
    runner, draft = FakeRunner(**LONG), FakeRunner(draft_model, **LONG)
    speculator = Speculator(ModelDrafter(draft, 0.3, VOCAB), runner.limits, 8)
    batcher = Batcher(runner, speculator=speculator)
    batcher.add(Request(Prompt(prompt), sampling, ctx_len=256))
    while batcher.busy:
        batcher.step()
    return len(runner.steps), len(draft.steps)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_good_draft_model_saves_most_steps(temperature):
    steps, _ = run_with_draft(noise, Sampling(max_tokens=200, temperature=temperature))
    assert steps < 45


def test_a_useless_draft_model_is_soon_left_alone():
    steps, draft_steps = run_with_draft(reciting([0]), Sampling(max_tokens=200))
    assert steps == 200 and 0 < draft_steps < 12


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_reply():
    assert run_with_draft(noise, Sampling(max_tokens=8), prompt=TEXT * 2)[1] == 0


class Guesser(Drafter):
    """Like a draft head: a guess is cheap, and right seven times in ten."""

    cost = 0.1

    def __init__(self, text):
        self.text, self.rng, self.rounds = text, random.Random(0), 0

    def chances(self, request, most):
        return [0.7] * most

    def guess(self, lengths):
        self.rounds += max(lengths.values(), default=0)
        return {
            request: [
                self.text[(len(request.tokens) + i) % len(self.text)] ^ (self.rng.random() > 0.7)
                for i in range(length)
            ]
            for request, length in lengths.items()
        }


class Machine:
    """An engine whose clock is what its steps would cost, if each further row cost `row_cost`."""

    def __init__(self, monkeypatch, note, drafter, row_cost, **limits):
        self.runner, self.row_cost = FakeRunner(reciting(TEXT), **LONG, **limits), row_cost
        self.batcher = Batcher(self.runner, speculator=Speculator(drafter, self.runner.limits, 15))
        self.clock, step = 0, self.runner.step

        def costed(chunks):
            self.clock += 1 + (len(chunks[0].tokens) - 1) * self.row_cost
            return step(chunks)

        monkeypatch.setattr(self.runner, "step", costed)
        monkeypatch.setattr(batching, "perf_counter", lambda: self.clock)
        monkeypatch.setattr(StepCost, "note", note)

    def reply(self, tokens, prompt=1):
        """Returns the rows of each step after the prompt."""
        self.batcher.add(Request(Prompt(TEXT[:prompt]), Sampling(max_tokens=tokens), ctx_len=256))
        self.batcher.step()
        self.runner.steps.clear()
        while self.batcher.busy:
            self.batcher.step()
        return [rows for (rows,) in self.runner.steps]


@pytest.mark.parametrize("limits", [{}, HYBRID])
def test_guessing_pays_from_the_first_reply_where_rows_are_dear(
    monkeypatch, untimed_speculation, limits
):
    guesser = Guesser(TEXT)
    machine = Machine(monkeypatch, untimed_speculation, guesser, 0.45, **limits)
    steps = machine.reply(100)
    assert max(steps[6:]) <= 3 and machine.clock + guesser.rounds * guesser.cost < 100


def test_guessing_is_taken_up_again_when_rows_have_become_cheap(monkeypatch, untimed_speculation):
    machine = Machine(monkeypatch, untimed_speculation, Guesser(TEXT), 0.8)
    assert machine.reply(100).count(1) > 85
    machine.row_cost = 0.1
    replies = [machine.reply(200) for _ in range(3)]
    assert len(replies[-1]) < 110


def test_a_draft_model_reads_no_prompt_where_it_would_save_next_to_nothing(
    monkeypatch, untimed_speculation
):
    draft = FakeRunner(reciting(TEXT), **LONG)
    machine = Machine(monkeypatch, untimed_speculation, ModelDrafter(draft, 0.3, VOCAB), 0.4)
    assert max(machine.reply(40)) > 1
    draft.steps.clear()
    for _ in range(5):
        machine.reply(100, prompt=60)
    assert not draft.steps


def test_drafts_are_shorter_where_right_guesses_may_have_to_run_again():
    plain, replayed = (choose_lengths([[0.8] * 15], StepCost(), 0, 256, r) for r in (False, True))
    assert 1 < replayed[0] < plain[0]


@pytest.mark.parametrize("row_cost", [0.05, 0.8])
def test_the_cost_of_a_row_is_learnt_from_noisy_steps(untimed_speculation, row_cost):
    rng, true, learnt = random.Random(0), StepCost(), StepCost()
    true.row_cost = row_cost
    for _ in range(200):
        rows, hiccup = rng.choice([1, 1, 2, 4, 9, 16]), 10 if rng.random() < 0.02 else 1
        untimed_speculation(learnt, rows, 0.01 * true(rows) * rng.uniform(0.9, 1.1) * hiccup)
    assert learnt.row_cost == pytest.approx(row_cost, rel=0.3)
    assert choose_lengths([[0.3] * 8], learnt, 0, 256) == [2 if row_cost < 0.1 else 0]


def test_one_plain_step_shows_what_the_rows_of_equal_steps_cost(untimed_speculation):
    true, learnt = StepCost(), StepCost()
    true.row_cost = 0.3
    for rows in [4, 4, 1, *[4] * 10]:
        untimed_speculation(learnt, rows, 0.01 * true(rows))
    assert learnt.row_cost > 0.16


def test_a_fuller_batch_gets_shorter_drafts():
    lengths = [choose_lengths([[0.8] * 15] * size, StepCost(), 0, 256)[0] for size in (1, 4, 64)]
    assert lengths[0] > lengths[1] > lengths[2] == 0
    assert sum(choose_lengths([[1.0] * 15] * 2, StepCost(), 0, max_rows=7)) <= 5


@pytest.mark.parametrize(
    "options", [{"draft_tokens": 4}, {"speculate": 4}, {"speculate": "lookup", "draft_tokens": 0}]
)
def test_bad_speculation_options_are_refused(make_llm, options):
    with pytest.raises(OptionError, match="draft_tokens"):
        make_llm(**options)
