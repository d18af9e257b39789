"""A decoder that is fed spans of rows from a second graph, against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from qiln import Sampling
from qiln.errors import RequestError
from qiln.prompt import Prompt, Span
from qiln.targets.cpu.run.runner import CpuRunner
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import assert_logits_differ, assert_logits_match
from tests.support.two_graphs import (
    export_with_tower,
    reference_decoder,
    reference_tower,
    source_of,
    source_rows,
)
from tests.targets.platforms import CPU, ORT

WIDTH, PAGE, CHUNK = 64, 32, 48
TOKENS = np.random.default_rng(0).integers(3, 256, 140).tolist()
SCORED = Sampling(max_tokens=4, ignore_eos=True, top_logprobs=5)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans") / "fed-by-tower"
    return tiny_checkpoint(folder, tokenizer=False, seed=3)


@pytest.fixture(scope="module")
def load(checkpoint):
    export = export_with_tower(checkpoint, checkpoint.parent / "export", continuous_batching=True)
    sizes = {"ctx_len": 160, "prefill_chunk": CHUNK}
    return lambda platform=CPU, **options: platform.open(export, **sizes | options)


@pytest.fixture
def tower_runs(monkeypatch):
    """The runner of each step that the tower takes."""
    runs, step = [], CpuRunner.step

    def noting(runner, chunks):
        if runner.limits.whole_inputs:
            runs.append(runner)
        return step(runner, chunks)

    monkeypatch.setattr(CpuRunner, "step", noting)
    return runs


def picture(start, end, seed=0, **settings):
    return Span(start, end, source_of(source_rows(end - start, seed)), **settings)


def grid(start, end, seed=0):
    """Its tokens see each other, and four by four they share a position."""
    positions = [start + n // 4 for n in range(end - start)]
    return picture(start, end, seed, positions=positions, two_way=True)


def reference(checkpoint, prompt, generated=()):
    tokens, rows, positions, visible = [*prompt.tokens, *generated], {}, [], []

    def text_until(end):
        following = max(positions, default=-1) + 1
        positions.extend(range(following, following + end - len(positions)))

    for span in prompt.spans:
        text_until(span.start)
        positions.extend(() if span.positions is None else span.positions.tolist())
        if span.two_way:
            visible += [*range(len(visible), span.start), *[span.end - 1] * (span.end - span.start)]
        if span.source:
            rows[span.start] = reference_tower(span.source.inputs()["rows"], WIDTH)
    text_until(len(tokens))
    visible += range(len(visible), len(tokens))
    return reference_decoder(checkpoint, tokens, rows, positions, visible)[0]


def assert_right(checkpoint, prompt, result):
    rows = reference(checkpoint, prompt, result.token_ids[:-1])[len(prompt.tokens) - 1 :]
    assert result.token_ids == rows.argmax(-1).tolist()
    logprobs = rows - np.logaddexp.reduce(rows, -1, keepdims=True)
    for top, want in zip(result.top_logprobs, logprobs, strict=True):
        assert list(top.values()) == pytest.approx(want[list(top)], abs=1e-4)


PROMPTS = {
    "rows": Prompt(TOKENS, [picture(40, 80)]),
    "rows at both ends": Prompt(TOKENS[:60], [picture(0, 9), picture(50, 60, seed=1)]),
    "positions": Prompt(TOKENS, [Span(40, 60, positions=[40, 47, 41, 41] * 5)]),
    "two-way": Prompt(TOKENS, [Span(40, 80, two_way=True), Span(80, 99, two_way=True)]),
    "all": Prompt(TOKENS, [grid(30, 70), picture(75, 100, seed=1)]),
}


@pytest.mark.parametrize("name", PROMPTS)
def test_logits_match_in_chunks_of_any_size(checkpoint, load, name):
    prompt = PROMPTS[name]
    with load() as llm, load(prefill_chunk=41) as other:
        logits = llm.logits(prompt)
        assert llm.stats().steps > 1
        assert_logits_match(logits, reference(checkpoint, prompt))
        assert_logits_differ(logits, llm.logits(prompt.tokens))
        assert np.array_equal(logits, other.logits(prompt))


@pytest.mark.parametrize(
    "options", [{}, {"speculate": "lookup"}, {"platform": ORT}], ids=["cpu", "lookup", "ort"]
)
def test_a_batch_matches(checkpoint, load, options):
    prompts = [Prompt(TOKENS[:20]), *PROMPTS.values()]
    with load(**options) as llm:
        for prompt, result in zip(prompts, llm.generate(prompts, SCORED), strict=True):
            assert_right(checkpoint, prompt, result)
        *_, last = llm.stream(prompts[-1], SCORED)
        assert last.result.token_ids == result.token_ids
        assert llm.submit(prompts[-1], SCORED).result().token_ids == result.token_ids


@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "disk"])
def test_spans_share_a_prefix_only_with_their_equals(
    checkpoint, load, tower_runs, tmp_path, on_disk
):
    first = grid(40, 80)
    late_change = [*TOKENS[:79], 1, *TOKENS[80:]]
    text = replace(first, source=None)
    # Each prompt, the pages that it finds cached, and how often the tower runs for it.
    cases = [
        (Prompt(TOKENS, [first]), 0, 1),
        (Prompt(TOKENS, [grid(40, 80)]), 4, 0),
        (Prompt(TOKENS[:85], [first]), 2, 0),  # it resumes inside the span, whose rows were kept
        (Prompt(TOKENS, [grid(40, 80, seed=1)]), 1, 1),
        (Prompt(TOKENS, [replace(first, positions=None)]), 1, 0),
        (Prompt(TOKENS, [replace(first, two_way=False)]), 1, 0),
        (Prompt(TOKENS, [text]), 1, 0),
        (Prompt(late_change, [text]), 1, 0),  # the span's first page sees that token too
        (Prompt(TOKENS), 1, 0),
    ]
    with load() as shared:
        for prompt, pages, runs in cases:
            tower_runs.clear()
            if on_disk:
                with load(prefix_cache_dir=tmp_path) as llm:
                    (result,) = llm.generate(prompt, SCORED)
            else:
                (result,) = shared.generate(prompt, SCORED)
            assert (result.cached_tokens, len(tower_runs)) == (pages * PAGE, runs)
            assert_right(checkpoint, prompt, result)


def test_the_tower_is_opened_once_and_closed_with_the_engine(load, tower_runs):
    with load(prefill_chunk=8) as llm:
        llm.generate([PROMPTS["rows"], PROMPTS["rows at both ends"]], SCORED)
        assert len(tower_runs) == 3 and len(set(tower_runs)) == 1 and tower_runs[0].model
        assert not llm._batcher.spans.held
    assert tower_runs[0]._model is None


@pytest.mark.parametrize("fault", ["rows", "runner"])
def test_a_failure_of_the_tower_fails_only_its_request(checkpoint, load, monkeypatch, fault):
    step = CpuRunner.step

    def failing(runner, chunks):
        if runner.limits.whole_inputs and len(chunks[0].tokens) == 5:
            raise OSError("a fault")
        return step(runner, chunks)

    if fault == "runner":
        monkeypatch.setattr(CpuRunner, "step", failing)
    bad = Prompt(TOKENS[:9], [Span(2, 7, source_of(source_rows(5) * np.nan))])
    good = Prompt(TOKENS[:9], [picture(2, 8)])
    with load() as llm:
        failed, spared = llm.submit_all([bad, good], SCORED)
        with pytest.raises(RequestError, match="graph 'tower'"):
            failed.result()
        assert_right(checkpoint, good, spared.result())


def test_a_source_of_the_wrong_width_fails_when_it_is_run(load):
    with load() as llm, pytest.raises(RequestError, match="wrong shape"):
        llm.generate(Prompt(TOKENS, [Span(0, 4, source_of(np.zeros((4, 3))))]))


def test_a_draft_model_does_not_guess_for_rows_that_it_cannot_see(load, checkpoint):
    sampling = Sampling(max_tokens=40, ignore_eos=True)
    with load(speculate=checkpoint) as llm:
        llm._batcher._speculator._drafter._cost = 0.01
        llm.generate(Prompt(TOKENS[:9], [picture(2, 8)]), sampling)
        assert llm.stats().drafted_tokens == 0
        llm.generate(Prompt(TOKENS[:9]), sampling)
        assert llm.stats().drafted_tokens > 0


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        (lambda: [Span(0, 49, two_way=True)], "one step, which holds 48.*prefill_chunk"),
        (lambda: [Span(0, 4, token_type=1)], "input 'token_type_ids'"),
        (lambda: [Span(0, 4, pooled=False)], "input 'pool_from'"),
        (lambda: [Span(0, 4, source_of(source_rows(4), "vision"))], "'vision'.*are: tower"),
        (lambda: [picture(0, 49)], "at most 48"),
        (lambda: [Span(0, 5, source_of(source_rows(4)))], "one row for each"),
        (lambda: [Span(0, 4, positions=[1])], "one for each"),
        (lambda: [Span(0, 1, positions=[-1])], "position must be"),
        (lambda: [Span(4, 4)], "end must be"),
        (lambda: [Span(0, 5), Span(4, 6)], "overlaps"),
        (lambda: [Span(139, 141)], "prompt has 140"),
        (lambda: [Span(1, 4, pooled=False)], "first tokens"),
    ],
)
def test_a_span_that_cannot_run_is_refused(load, spans, message):
    with load() as llm, pytest.raises(RequestError, match=message):
        llm.check(Prompt(TOKENS, spans()))


def test_a_model_without_the_input_refuses_the_span(make_llm):
    with pytest.raises(RequestError, match="input 'rows'"):
        make_llm().generate(Prompt([1, 2], [picture(0, 1)]))
