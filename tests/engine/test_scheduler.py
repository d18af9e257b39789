import random
from collections import Counter
from contextlib import closing
from dataclasses import asdict

import pytest

from qiln import Sampling
from qiln.engine.batcher import Batcher
from qiln.engine.memory.disk import DiskBackedManager
from qiln.engine.memory.manager import MemoryManager
from qiln.engine.memory.pages import Pages
from qiln.engine.memory.prefix_folder import PrefixFolder
from qiln.engine.requests.request import LoadedAdapter, Request
from qiln.engine.scheduling.prefill_cost import PrefillCost
from qiln.engine.sequence import SequenceState
from qiln.engine.speculation.draft import ModelDrafter
from qiln.engine.speculation.lookup import LookupDrafter
from qiln.engine.speculation.speculator import Speculator
from qiln.lora import Adapter
from qiln.prompt import Prompt
from tests.engine.schedules import assert_same, random_jobs, run_schedule, run_solo, with_spans
from tests.support.checkpoints import VOCAB
from tests.support.fake_runner import FIXED, FakeRunner, FakeTower, noise

CONTEXT = 40
OVERFLOWS = 290
KINDS = ("plain", "windowed", "recurrent", "hybrid")


def runner_with_adapters(kind=FakeRunner, **limits):
    runner = kind(overflows=OVERFLOWS, ctx_len=CONTEXT, **limits)
    loaded = [LoadedAdapter(runner.load_adapter(Adapter(name, {})), name) for name in "ab"]
    return runner, [None, *loaded]


def often_right(history, adapter):
    return noise(history, adapter if len(history) % 5 else "wrong")


def layers(rng, kind, size):
    """From the least memory that a runner may offer, to plenty."""
    limits = {}
    if kind in ("windowed", "hybrid"):
        window = rng.choice([1, 5, 9, 17])
        least = -(-(window - 1) // size) + 1
        limits.update(
            window=window, window_page_count=least + rng.choice([0, 2, least * 2, 200, 200])
        )
    if kind in ("recurrent", "hybrid"):
        limits.update(state_slots=rng.choice([2, 5, 8, 50, 50]))
    return limits


class Faltering(FakeRunner):
    """Now and then a step of several chunks does all its work, and then fails."""

    def step(self, chunks):
        logits = super().step(chunks)
        if len(chunks) > 1 and len(self.steps) % 23 == 0:
            raise MemoryError
        return logits


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spans", [False, True], ids=["text", "spans"])
def test_any_schedule_gives_each_request_its_solo_logits(kind, spans):
    seen = Counter()
    for seed in range(100, 112) if spans else range(40):
        rng = random.Random(f"{kind} {seed}")
        size, chunks = rng.choice([1, 3, 4, 8]), rng.randint(1, 6)
        runner, adapters = runner_with_adapters(
            rng.choice([FakeRunner, Faltering]),
            **layers(rng, kind, size),
            page_size=size,
            page_count=-(-CONTEXT // size) + rng.choice([0, 3, 100]),
            max_chunks=chunks,
            max_tokens=chunks + rng.choice([0, 5, 50]),
        )
        draft = FakeRunner(
            often_right,
            ctx_len=rng.choice([24, 64]),
            page_count=rng.choice([16, 64]),
            **layers(rng, rng.choice(KINDS), 4),
        )
        drafter = rng.choice([None, LookupDrafter(), ModelDrafter(draft, 0.05, VOCAB)])
        batcher = Batcher(
            runner,
            prefill_chunk=rng.choice([1, 4, 7, None]),
            prefill_cost=PrefillCost(1, rng.choice([0, 0.3])),
            memory=MemoryManager(runner.limits, rng.choice([0, 8, 1000, 1000])),
            speculator=drafter and Speculator(drafter, runner.limits, rng.randint(1, 8)),
            spans=FakeTower.span_rows(),
        )
        jobs = random_jobs(rng, 8, CONTEXT, adapters, overflows=OVERFLOWS)
        if spans:
            jobs = with_spans(rng, jobs, batcher.memory.longest_chunk)
        solo = run_solo(runner_with_adapters()[0], jobs)
        for _cold_then_warm in range(2):
            assert_same(run_schedule(batcher, jobs, CONTEXT, rng, cancel_chance=0.02), solo)
        assert not any(OVERFLOWS in tokens for _, tokens in batcher.memory.pages.slots)
        failed = sum(trace.outcome[0] == "failed" for trace in solo)
        seen.update(
            asdict(batcher.counts), preemptions=batcher.scheduler.preemptions, failed=failed
        )
    assert (
        min(seen.values()) > (5 if spans else 20)
        and seen["drafted_tokens"] > seen["accepted_tokens"]
    ), seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spans", [False, True], ids=["text", "spans"])
def test_any_schedule_over_a_damaged_folder_gives_the_solo_logits(
    kind, spans, tmp_path, monkeypatch
):
    monkeypatch.setattr("qiln.engine.memory.disk._SECONDS_A_STEP", 0)  # a file a step
    rng = random.Random(kind)
    jobs = random_jobs(rng, 8, CONTEXT, runner_with_adapters()[1], overflows=OVERFLOWS)
    shapes, loaded = layers(rng, kind, 4), 0
    if spans:
        jobs = with_spans(rng, jobs, Batcher(FakeRunner(**shapes)).memory.longest_chunk)
    solo = run_solo(runner_with_adapters()[0], jobs)
    for restart in range(12):
        runner, _ = runner_with_adapters(**shapes, page_count=rng.choice([12, 64]))
        folder = PrefixFolder(tmp_path, 2**20)
        with closing(DiskBackedManager(runner.limits, 1000, folder, "fake", runner)) as memory:
            speculator = Speculator(LookupDrafter(), runner.limits, 4)
            batcher = Batcher(
                runner, memory=memory, speculator=speculator, spans=FakeTower.span_rows()
            )
            some = rng.sample(range(8), 3)
            traces = run_schedule(batcher, [jobs[n] for n in some], CONTEXT, rng, 0.02)
            assert_same(traces, [solo[n] for n in some])
        loaded += batcher.counts.cached_tokens
        for path in folder.path.iterdir() if restart % 3 == 2 else ():
            if rng.random() < 0.1:
                path.write_bytes(rng.randbytes(rng.choice([0, path.stat().st_size])))
    assert loaded > 60


def test_fixed_shape_slots_are_refilled_without_preemption():
    rng = random.Random(0)
    runner, adapters = runner_with_adapters(page_size=CONTEXT, page_count=4, **FIXED)
    batcher, jobs = Batcher(runner), random_jobs(rng, 12, CONTEXT, adapters)
    traces = run_schedule(batcher, jobs, CONTEXT, rng)
    assert max(map(len, runner.steps)) == 4 and batcher.scheduler.preemptions == 0
    assert_same(traces, run_solo(runner, jobs))


@pytest.mark.parametrize(("streamed", "chunk"), [(False, 100), (True, 64)])
def test_a_long_prompt_never_freezes_a_running_request(streamed, chunk):
    runner = FakeRunner(ctx_len=512, max_tokens=128, page_count=256)
    batcher = Batcher(runner, prefill_chunk=100)
    running = Request(Prompt([1]), Sampling(), ctx_len=512, streamed=streamed)
    batcher.add(running)
    batcher.step()
    batcher.add(Request(Prompt([2] * 400), Sampling(), ctx_len=512))
    for _ in range(4):
        batcher.step()
    assert runner.steps[1:] == [[1, chunk]] * 4 and running.generated == 5


def test_pages_that_were_used_go_out_before_untouched_ones():
    pages, seq = Pages(count=100, size=4), SequenceState(Prompt([1]), 500)
    for count in (3, 4):
        pages.admit(seq, [])
        assert pages.grow(seq, 4 * count) and not pages.grow(seq, 401)
        assert pages.held[seq].pages == list(range(count))
        pages.release(seq)


def test_the_prefix_cache_does_not_grow_to_the_whole_budget():
    runner = FakeRunner(page_count=10_000)
    batcher = Batcher(runner, memory=MemoryManager(runner.limits, 40))
    for token in range(200):
        batcher.add(Request(Prompt([token] * 9), Sampling(max_tokens=2), ctx_len=64))
        while batcher.busy:
            batcher.step()
    assert 10 <= batcher.memory.pages.slots.touched <= 14


def test_the_audit_notices_a_leaked_page():
    pages = Pages(count=4, size=4)
    pages.slots.take()
    with pytest.raises(AssertionError):
        pages.audit()
