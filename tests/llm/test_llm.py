import asyncio
import gc
import math
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qiln import Sampling
from qiln.errors import AdapterError, EngineError, OptionError, RequestError, UnsupportedError
from qiln.lora import Adapter
from tests.support.checkpoints import BOS, PAD, VOCAB
from tests.support.fake_runner import FIXED, FakeRunner, fake_llm, noise, reciting

FEW = Sampling(max_tokens=6)


def greedy(prompt, count=6, adapter=None):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(noise(tokens, adapter).argmax()))
    return tokens[len(prompt) :]


def ids_of(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("count", [0, 1, 4, 5, 300])
def test_one_result_per_prompt_in_order(make_llm, count):
    prompts = [[token] * (1 + token % 7) for token in range(count)]
    samplings = [Sampling(max_tokens=token % 4) for token in range(count)]
    results = make_llm().generate(iter(prompts), samplings)
    assert ids_of(results) == [greedy(prompt, prompt[0] % 4) for prompt in prompts]


def test_every_form_of_prompt(make_llm, tokenizer):
    llm, messages = make_llm(), [{"role": "user", "content": "hi"}]
    ids, chat_ids = tokenizer.encode("hi"), tokenizer.encode_chat(messages)
    assert ids.count(BOS) == chat_ids.count(BOS) == 1
    for prompts in ("hi", ["hi"], ids, [ids], (tuple(ids),), np.array([ids]), [np.array(ids)]):
        assert ids_of(llm.generate(prompts, FEW)) == [greedy(ids)]
    results = [
        llm.chat(messages, FEW),
        *llm.generate(messages, FEW),
        *llm.generate([messages], FEW),
    ]
    assert ids_of(results) == [greedy(chat_ids)] * 3
    assert pickle.loads(pickle.dumps(results)) == results


def test_logits_cover_every_position_even_when_the_prefix_is_cached(make_llm):
    llm, prompt = make_llm(), list(range(64))
    for _ in range(2):
        assert np.array_equal(llm.logits(prompt), [noise(prompt[: n + 1], None) for n in range(64)])


def test_a_model_without_a_tokenizer_takes_token_ids(make_llm, tmp_path):
    llm = make_llm(folder=tmp_path)
    (result,) = llm.generate([[1]], FEW)
    assert (result.text, result.token_ids) == ("", greedy([1]))
    for prompt, sampling in (("text", FEW), ([1], Sampling(stop="x"))):
        with pytest.raises(RequestError, match="tokenizer"):
            llm.generate([prompt], sampling)


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ("", FEW, "empty"),
        ([], FEW, "empty"),
        ([1] * 65, FEW, "65 tokens.*64"),
        ("x" * 100_000, FEW, "100000 characters.*64"),
        ([VOCAB], FEW, "300.*299"),
        ([-1], FEW, "-1"),
        ([1.0], FEW, "token ids"),
        ([True], FEW, "token ids"),
        (b"bytes", FEW, "token ids"),
        ("\ud800", FEW, "Unicode"),
        ([1], Sampling(logit_bias={VOCAB: 1}), "logit_bias"),
        ([1], Sampling(regex="("), "regex"),
        ([1], {"max_tokens": 1}, "Sampling"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_bad_request_is_refused_before_anything_runs(make_llm, prompt, sampling, message):
    llm = make_llm()
    with pytest.raises(RequestError, match=rf"prompts\[1\].*{message}"):
        llm.generate([[1], prompt], [FEW, sampling])
    for call in (llm.stream, llm.astream, llm.submit, llm.check):
        with pytest.raises(RequestError, match=message):
            call(prompt, sampling)
    assert llm.runner.steps == []


def test_settings_must_come_one_or_one_each(make_llm):
    with pytest.raises(RequestError, match="3 prompts came with 2"):
        make_llm().generate([[1]] * 3, [FEW] * 2)
    with pytest.raises(AdapterError, match="'sql'; none is loaded"):
        make_llm().generate([[1]], adapters="sql")


def test_a_request_that_fails_midway_harms_no_other(make_llm):
    def model(history, adapter):
        if history[0] == 2 and len(history) > 2:
            raise ValueError("the runner refuses this one")
        return noise(history, adapter) * (math.nan if history[0] == 1 and len(history) > 3 else 1)

    all_banned = Sampling(temperature=1, logit_bias=dict.fromkeys(range(VOCAB), -math.inf))
    llm = make_llm(FakeRunner(model))
    healthy, *doomed = llm.submit_all([[0], [1], [2], [3]], [FEW, FEW, FEW, all_banned])
    for generation in doomed:
        with pytest.raises(RequestError):
            generation.result()
    assert healthy.result().token_ids == greedy([0])


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_scoring_a_prompt_whose_logits_are_not_finite_spares_the_others(make_llm, fault):
    def model(history, adapter):
        return noise(history, adapter) + (fault if history[0] == 1 else 0)

    llm, scoring = make_llm(FakeRunner(model)), Sampling(max_tokens=0, prompt_logprobs=0)
    healthy, doomed = llm.submit_all([[0], [1, 2, 3]], [FEW, scoring])
    with pytest.raises(RequestError, match="not finite"):
        doomed.result()
    assert healthy.result().token_ids == greedy([0])


def test_ctrl_c_just_before_a_request_is_handed_over_leaves_the_engine_usable(make_llm):
    llm = make_llm()
    interrupts, post = [KeyboardInterrupt], llm._worker.post

    def interrupted_once(command):
        if interrupts:
            raise interrupts.pop()
        post(command)

    llm._worker.post = interrupted_once
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1]], FEW)
    assert ids_of(llm.generate([[2]], FEW)) == [greedy([2])]


def test_a_stop_string_can_be_a_special_token_though_text_leaves_those_out(make_llm):
    llm = make_llm(FakeRunner(reciting([0, 70, 71, PAD, 72])))
    (result,) = llm.generate([[0]], Sampling(max_tokens=4, stop=["zz", "<pad>"]))
    assert (result.token_ids, result.finish_reason, result.stop_token) == ([70, 71], "stop", PAD)


def test_a_broken_runner_fails_every_request_and_says_so(make_llm):
    llm = make_llm(FakeRunner(lambda history, adapter: 1 / 0))
    for generation in llm.submit_all([[1]] * 6):
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            generation.result()
    assert "ZeroDivisionError" in llm.stats().error
    with pytest.raises(EngineError, match="failed"):
        llm.generate([[1]])


def test_the_prefix_cache_reports_what_it_supplied(make_llm):
    llm, prompt = make_llm(), list(range(21))
    prompts = [prompt, prompt, prompt[:20], [*prompt[:10], 99, 99, 99], [99, *prompt]]
    results = [llm.generate([each], FEW)[0] for each in prompts]
    assert [result.cached_tokens for result in results] == [0, 20, 16, 8, 0]
    assert ids_of(results) == [greedy(each) for each in prompts]
    assert (llm.stats().cached_tokens, llm.stats().generated_tokens) == (44, 30)
    llm.clear_prefix_cache()
    assert llm.generate([prompt], FEW)[0].cached_tokens == 0
    uncached = make_llm(prefix_cache=False)
    assert [uncached.generate([prompt], FEW)[0].cached_tokens for _ in range(2)] == [0, 0]


def test_timings_are_in_order(make_llm):
    timings = make_llm().generate([[1]], FEW)[0].timings
    assert 0 < timings.queued < timings.first_token < timings.total
    assert timings.decode_rate == pytest.approx(5 / (timings.total - timings.first_token))


def test_fixed_shapes_refuse_what_they_cannot_honour(make_llm):
    for option in ({"prefix_cache": True}, {"speculate": "lookup"}):
        runner = FakeRunner(page_size=64, **FIXED)
        with pytest.raises(OptionError, match=next(iter(option))):
            make_llm(runner, **option)
        assert runner.closed
    with pytest.raises(UnsupportedError, match="adapters="):
        make_llm(FakeRunner(page_size=64, **FIXED)).load_adapter("a", "anywhere")


def test_cancelling_frees_pages_in_the_queue_in_prefill_and_in_decode(make_llm):
    llm = make_llm(runner := FakeRunner(max_chunks=2))
    runner.hold()
    generations = llm.submit_all([[1], [2] * 60, [3]])
    runner.allow(1)
    runner.await_step(), runner.await_step()
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.free_pages) == (2, 1, 48) and stats.stalled_seconds
    for generation in generations * 2:
        generation.cancel()
    runner.allow()
    results = [generation.result() for generation in generations]
    assert ids_of(results) == [greedy([1], 2), [], []] and len(runner.steps) == 2
    assert {result.finish_reason for result in results} == {"cancelled"}
    assert llm.stats().free_pages == 64


def test_a_running_request_keeps_the_adapter_that_it_began_with(make_llm, monkeypatch):
    monkeypatch.setattr("qiln.llm.adapter_loading.read_adapter", lambda s, *_, **__: Adapter(s, {}))
    llm = make_llm(runner := FakeRunner())
    runner.hold()
    llm.load_adapter("sql", "old")
    first = llm.submit([1], FEW, "sql")
    runner.await_step()
    llm.load_adapter("sql", "new")
    second = llm.submit([1], FEW, "sql")
    llm.unload_adapter("sql")
    assert llm.adapters == () and set(runner.adapters.values()) == {None, "old", "new"}
    runner.allow()
    assert first.result().token_ids == greedy([1], adapter="old")
    assert second.result().token_ids == greedy([1], adapter="new")
    llm.logits([1])
    assert list(runner.adapters.values()) == [None]


def test_a_dropped_stream_is_cancelled(make_llm):
    llm = make_llm(runner := FakeRunner())
    runner.hold()
    runner.allow(1)
    stream = llm.stream([1])
    assert next(stream).token_ids == greedy([1], 1)
    del stream
    runner.allow()
    assert ids_of(llm.generate([[2]], FEW)) == [greedy([2])] and len(runner.steps) <= 8


def test_ctrl_c_returns_while_the_step_still_runs(make_llm):
    llm = make_llm(runner := FakeRunner())
    runner.hold()

    def interrupt():
        runner.await_step()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            llm.generate([[1] * 60] * 9)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert runner.steps == []
    runner.allow()
    assert ids_of(llm.generate([[1] * 50], FEW)) == [greedy([1] * 50)]
    assert llm.stats().generated_tokens == 6


def test_threads_share_one_llm(make_llm):
    llm = make_llm(FakeRunner(page_count=20))

    def work(token):
        prompt = [token % 3] * 9 + [token]
        if token % 2:
            return [t for piece in llm.stream(prompt, FEW) for t in piece.token_ids] == greedy(
                prompt
            )
        return ids_of(llm.generate([prompt] * 2, FEW)) == [greedy(prompt)] * 2

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))


def test_asyncio_streams_and_batches_run_together(make_llm):
    llm = make_llm()

    async def read(token):
        return [t async for piece in llm.astream([token], FEW) for t in piece.token_ids]

    async def main():
        return await asyncio.gather(llm.agenerate([[8], [9]], FEW), *map(read, range(8)))

    batch, *streams = asyncio.run(main())
    assert streams + ids_of(batch) == [greedy([token]) for token in range(10)]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_cancelled_task_cancels_its_request(make_llm, streamed):
    llm = make_llm(runner := FakeRunner())
    runner.hold()

    async def main():
        task = asyncio.ensure_future(anext(llm.astream([1])) if streamed else llm.agenerate([[1]]))
        await asyncio.to_thread(runner.await_step)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    runner.allow()
    llm.generate([[2]], FEW)
    assert len(runner.steps) == 7


def test_closing_fails_unfinished_requests_and_frees_the_runner(make_llm):
    llm = make_llm(runner := FakeRunner())
    runner.hold()
    generation = llm.submit([1])
    runner.await_step()
    (closer := threading.Thread(target=llm.close)).start()
    while not llm.stats().error:
        closer.join(0.001)
    assert not runner.closed  # not under a running step
    runner.allow()
    closer.join()
    assert runner.closed
    for call in (generation.result, lambda: llm.generate([[1]]), lambda: llm.generate([])):
        with pytest.raises(EngineError, match="closed"):
            call()
    llm.close()


def test_a_forgotten_llm_closes_once_its_requests_are_over(tokenizer_folder):
    runner = FakeRunner()
    generation = fake_llm(tokenizer_folder, runner).submit([1], FEW)
    gc.collect()
    assert generation.result().token_ids == greedy([1]) and not runner.closed
    engines = [thread for thread in threading.enumerate() if thread.name == "qiln-engine"]
    del generation
    while not runner.closed:
        engines[-1].join(0.001)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_at_once_and_the_parent_carries_on(make_llm):
    llm = make_llm()
    unread = llm.submit([1], FEW)
    llm.generate([[1]], FEW)
    if (child := os.fork()) == 0:
        refusals = 0
        try:
            signal.alarm(30)
            for call in (lambda: llm.generate([[1]]), unread.result):
                with pytest.raises(EngineError, match="fork"):
                    call()
                refusals += 1
            llm.close()
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert ids_of([unread.result(), *llm.generate([[1]], FEW)]) == [greedy([1])] * 2
