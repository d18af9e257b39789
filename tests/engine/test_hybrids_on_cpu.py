"""The engine over native windowed and recurrent layers, and over values that overflow."""

import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, replace

import pytest

from qiln import LLM, Sampling
from qiln.adapters.reader import read_adapter
from qiln.engine.batcher import Batcher
from qiln.engine.memory.manager import MemoryManager
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.speculation.draft import ModelDrafter
from qiln.engine.speculation.lookup import LookupDrafter
from qiln.engine.speculation.speculator import Speculator
from qiln.errors import RequestError
from tests.cpu.test_faults import BAD, overflowing
from tests.engine.schedules import assert_same, random_jobs, run_schedule, run_solo
from tests.engine.test_on_cpu import SCORED, bits, open_runner
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import VOCAB, tiny_checkpoint

CONTEXT = 256


def check_schedules(model, rng, adapter=None, overflows=None, **options):
    """Returns the counts of each schedule, and the solo runs."""
    counts = []
    with ExitStack() as opened:

        def runner_with(**more):
            runner, info = open_runner(model, ctx_len=CONTEXT, **options, **more)
            runner = opened.enter_context(runner)
            fitted = [read_adapter(adapter, info)] if adapter else []
            return runner, [LoadedAdapter(runner.load_adapter(a), a.digest) for a in fitted]

        alone, loaded = runner_with(threads=1)
        jobs = random_jobs(rng, 12, CONTEXT, [None, None, *loaded], overflows=overflows)
        solo = run_solo(alone, jobs)
        for drafter in (LookupDrafter(), ModelDrafter(alone, 0.05, VOCAB)):
            runner, _ = runner_with(threads=rng.randint(1, 2), max_batch=5)
            runner.limits = limits = replace(
                runner.limits,
                page_count=14,
                window_page_count=min(runner.limits.window_page_count, 12),
                state_slots=min(runner.limits.state_slots, 10),
            )
            batcher = Batcher(
                runner,
                prefill_chunk=rng.choice([17, 32, 256]),
                memory=MemoryManager(runner.limits, 1000),
                speculator=Speculator(drafter, limits, 8),
            )
            for warm in range(5):  # so few pages may have lost every prefix by its next turn
                assert_same(run_schedule(batcher, jobs, CONTEXT, rng, cancel_chance=0.003), solo)
                if warm and batcher.counts.cached_tokens:
                    break
            assert not any(overflows in tokens for _, tokens in batcher.memory.pages.slots)
            counts.append(
                Counter(asdict(batcher.counts), preemptions=batcher.scheduler.preemptions)
            )
    return counts, solo


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm3", "nemotron_h", "gemma4_text"])
def test_any_schedule_on_a_hybrid_gives_each_request_its_solo_logits(tmp_path, family):
    model = tiny_checkpoint(tmp_path / "model", family)
    adapter = tiny_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    counts, _ = check_schedules(model, random.Random(family), adapter, weights="int8")
    for seen in counts:  # the cache, preemption and speculation were all at work at once
        assert min(seen.values()) > 0 and seen["drafted_tokens"] > seen["accepted_tokens"], seen


def test_requests_that_overflow_leave_the_others_their_solo_logits(tmp_path):
    model = overflowing(tmp_path, "v")
    _, solo = check_schedules(model, random.Random(0), overflows=BAD, weights="exact")
    assert 0 < sum(trace.outcome[0] == "failed" for trace in solo) < len(solo) - 3


def test_an_overflow_fails_only_its_own_request(tmp_path):
    model, clean = overflowing(tmp_path, "v"), list(range(100, 170))
    with LLM(model, weights="exact", threads=1) as llm:
        want = bits(llm.generate([clean], SCORED)[0])
        llm.clear_prefix_cache()
        for call in (llm.generate, llm.logits):
            with pytest.raises(RequestError, match="not finite"):
                call([*clean[:66], BAD, 1, 2])
        assert bits(llm.generate([clean], SCORED)[0]) == want


def test_a_rejected_guess_that_overflows_is_harmless(tmp_path, monkeypatch):
    model, prompt = overflowing(tmp_path, "v"), list(range(100, 120))
    sampling = replace(SCORED, max_tokens=50, logit_bias={BAD: -100})
    monkeypatch.setattr(LookupDrafter, "chances", lambda self, request, most: [1.0] * min(most, 2))
    monkeypatch.setattr(LookupDrafter, "guess", lambda self, n: {r: [BAD] * n[r] for r in n})
    with LLM(model, weights="exact", threads=1) as llm:
        want = bits(llm.generate([prompt], sampling)[0])
    with LLM(model, weights="exact", threads=1, speculate="lookup") as llm:
        (result,) = llm.generate([prompt], sampling)
        assert bits(result) == want and llm.stats().drafted_tokens > 50
        assert (
            llm.generate([prompt + result.token_ids], Sampling(max_tokens=1))[0].cached_tokens == 64
        )


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm3"])
def test_a_conversation_resumes_from_disk_with_the_same_bits(tmp_path, family):
    model, first = tiny_checkpoint(tmp_path / "model", family), list(range(150))
    second = [*first[:-3], *range(40)]
    with LLM(model, weights="int8", threads=1, prefix_cache_dir=tmp_path) as llm:
        llm.generate([first], SCORED)
    with LLM(model, weights="int8", threads=1, prefix_cache_dir=tmp_path) as llm:
        (result,) = llm.generate([second], SCORED)
    with LLM(model, weights="int8", threads=1, prefix_cache=False) as llm:
        assert bits(result) == bits(llm.generate([second], SCORED)[0])
    assert result.cached_tokens == 128
