"""No request holds up another, or spoils its answer."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from qiln import LLM, Sampling
from qiln.errors import CapacityError, RequestError
from qiln.info import KvShape
from tests.support.checkpoints import VOCAB
from tests.support.fake_runner import FakeRunner, fake_llm, reciting

FEW = Sampling(max_tokens=3)
LONG = {"ctx_len": 4096, "page_size": 32, "page_count": 512, "max_tokens": 64}
OVERFLOWS = 290


def run_steps(runner, count):
    """Lets that many steps end, and waits until the next has begun."""
    runner.allow(count)
    for _ in range(count):
        runner.await_step()


def begin(llm, prompts, sampling=FEW):
    """Submits them, and holds their first step."""
    llm.runner.hold()
    generations = llm.submit_all(prompts, sampling)
    llm.runner.await_step()
    return generations


def finish(llm, *generations):
    llm.runner.allow()
    return [generation.result() for generation in generations]


def test_a_short_prompt_waits_only_for_the_step_in_progress(make_llm):
    llm = make_llm(runner := FakeRunner(**LONG))
    long = begin(llm, [[1] * 2000, [2] * 2000])
    finish(llm, llm.submit([3] * 4, FEW), *long)
    assert runner.steps[:4] == [[64], [4], [1, 63], [1, 63]]


def test_a_next_turn_is_short_if_its_history_is_cached(make_llm):
    llm = make_llm(runner := FakeRunner(**LONG))
    llm.generate([[3] * 1600], FEW)
    runner.steps.clear()
    long = begin(llm, [[1] * 2000])
    finish(llm, llm.submit([3] * 1610, FEW), *long)
    assert runner.steps[:2] == [[64], [10]]


def test_a_long_prompt_finishes_though_short_ones_keep_coming(make_llm):
    llm = make_llm(runner := FakeRunner(**LONG))
    (long,) = begin(llm, [[1] * 1280])
    short = [llm.submit([n] * 60, Sampling(max_tokens=1)) for n in range(2, 200)]
    first, *_ = finish(llm, long, *short)
    assert first.timings.total < short[60].result().timings.total and len(runner.steps) > 200


def test_a_short_prompt_passes_one_that_waits_for_memory(make_llm):
    llm = make_llm(FakeRunner(**{**LONG, "ctx_len": 512, "page_count": 16}))
    first, second = begin(llm, [[1] * 300, [2] * 300], Sampling(max_tokens=100))
    run_steps(llm.runner, 10)
    short = llm.submit([3] * 4, FEW)
    run_steps(llm.runner, 5)
    stats = llm.stats()
    finish(llm, first, second, short)
    assert (stats.running, stats.waiting) == (1, 1)


def test_a_client_of_many_choices_gives_way_to_another(make_llm):
    llm = make_llm(FakeRunner(max_chunks=8, **LONG))
    many = begin(llm, [[1] * 40] * 128, Sampling(max_tokens=20))
    run_steps(llm.runner, 8)
    short = llm.submit([3] * 4, FEW)
    run_steps(llm.runner, 4)
    stats = llm.stats()
    _, *results = finish(llm, short, *many)
    assert stats.running + stats.waiting == 128 and llm.runner.steps[9] == [4]
    assert len({tuple(result.token_ids) for result in results}) == 1


def test_chunks_shrink_with_depth(tokenizer_folder):
    with fake_llm(tokenizer_folder) as small:
        graph = replace(small.info.main, kv=(KvShape(5, 64),) * 32)
        info = replace(small.info, parameters=362_000_000, graphs=(graph,))
        package = replace(small.package, info=info)
    runner = FakeRunner(reciting([0]), **{**LONG, "max_tokens": 256})
    with LLM.from_runner(package, runner) as llm:
        for prompt in ([2] * 512, [1] * 4000):
            llm.generate([prompt], Sampling(max_tokens=1))
    sizes = [size for (size,) in runner.steps]
    assert sizes[:2] == [256, 256] and sizes == sorted(sizes, reverse=True) and sizes[-2] < 80


def test_choices_share_their_large_settings(make_llm):
    llm = make_llm(runner := FakeRunner(reciting([0], 50_000), vocab_size=50_000, **LONG))
    ids = range(1, 49_000)
    sampling = Sampling(
        max_tokens=1,
        seed=1,
        logit_bias=dict.fromkeys(ids, 1),
        stop_token_ids=list(ids),
        stop="<pad>",
        repetition_penalty=1.1,
    )
    runner.hold()
    tracemalloc.start()
    try:
        choices = [replace(sampling, seed=seed) for seed in range(16)]
        generations = llm.submit_all([list(range(1000))] * 16, choices)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        runner.allow()
    assert [each.result().token_ids for each in generations] == [[0]] * 16 and peak < 6e6
    assert pickle.loads(pickle.dumps(sampling)) == sampling
    with pytest.raises(TypeError, match="new Sampling"):
        sampling.logit_bias[0] = 1


def test_a_prompt_far_too_long_is_refused_before_it_is_all_tokenised(make_llm, monkeypatch):
    llm, lengths = make_llm(FakeRunner(**LONG)), []
    encode = type(llm.tokenizer).encode

    def counting(tokenizer, text, *arguments, **keywords):
        lengths.append(len(text))
        return encode(tokenizer, text, *arguments, **keywords)

    monkeypatch.setattr(type(llm.tokenizer), "encode", counting)
    text = "word " * 200_000
    conversation = [{"role": "user", "content": text}]
    for call in (
        lambda: llm.generate(text),
        lambda: llm.generate(conversation),
        lambda: llm.chat(conversation),
    ):
        with pytest.raises(RequestError, match="context holds 4096"):
            call()
    assert 0 < sum(lengths) < 100_000


def test_a_stream_that_nobody_reads_holds_few_pieces_and_loses_nothing(make_llm):
    llm, sampling = make_llm(FakeRunner(**LONG)), Sampling(max_tokens=300, logprobs=0)
    unread = llm.submit([1], sampling, stream=True)
    (want,) = llm.generate([[1]], sampling)
    pieces = list(unread)
    assert len(pieces) <= 129 and "".join(piece.text for piece in pieces) == want.text
    assert [score for piece in pieces for score in piece.logprobs] == want.logprobs


@pytest.mark.parametrize("length", [30, 60], ids=["in the last chunk", "in an earlier one"])
def test_overflow_fails_one_request_and_stays_out_of_the_prefix_cache(make_llm, length):
    llm = make_llm(FakeRunner(overflows=OVERFLOWS))
    prompt = [*range(22), OVERFLOWS, *range(length - 23)]
    for call in (llm.logits, llm.generate, llm.generate):
        with pytest.raises(RequestError, match="not finite"):
            call(prompt)
    assert llm.stats().cached_tokens <= 2 * 20
    assert llm.generate([prompt[:22]], FEW)[0].cached_tokens >= 16
    assert np.isfinite(llm.logits(prompt[:22])).all()


def test_logits_too_large_for_memory_are_refused(make_llm, monkeypatch):
    llm = make_llm()
    monkeypatch.setattr("qiln.targets.cpu.machine.total_memory", lambda: 40 * VOCAB * 4)
    assert llm.logits([1] * 20).shape == (20, VOCAB)
    with pytest.raises(CapacityError, match=r"60 tokens.*prompt_logprobs"):
        llm.logits([1] * 60)
