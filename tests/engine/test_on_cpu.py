"""The engine over the native runner."""

import os
import random
import signal
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import asdict, replace

import numpy as np
import pytest

from qiln import LLM, Sampling, export
from qiln.adapters.reader import read_adapter
from qiln.engine.batcher import Batcher
from qiln.engine.memory.manager import MemoryManager
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.speculation.draft import ModelDrafter
from qiln.engine.speculation.lookup import LookupDrafter
from qiln.engine.speculation.speculator import Speculator
from qiln.errors import AdapterError, OptionError, QilnError, RequestError
from qiln.options import Options
from qiln.pipeline import prepare
from qiln.targets import get_target
from tests.engine.schedules import assert_same, random_jobs, run_schedule, run_solo
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import VOCAB, tiny_checkpoint
from tests.support.oracle import assert_logits_match, reference_greedy, reference_logits

EXACT = {"weights": "exact", "kv": "float32", "threads": 1}
SCORED = Sampling(max_tokens=10, ignore_eos=True, top_logprobs=3)


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    settings = {
        "a": {"r": 5, "target_modules": ["q_proj", "v_proj"]},
        "b": {"r": 8, "target_modules": ["up_proj", "down_proj", "k_proj"], "seed": 1},
        "c": {"r": 32, "seed": 2},
    }
    folder = tmp_path_factory.mktemp("adapters")
    return {
        name: tiny_adapter(tiny_llama, folder / name, **each) for name, each in settings.items()
    }


def bits(result):
    return result.token_ids, result.top_logprobs


def open_runner(model, **options):
    package, options = prepare(model, Options(**options))
    return closing(get_target("cpu").open(package, options)), package.info


@pytest.mark.parametrize("kv", ["float32", "float16", "mxint8"])
@pytest.mark.parametrize("weights", ["exact", "int8", "mxfp6", "int4"])
def test_any_schedule_gives_each_request_its_solo_logits(tiny_llama, adapters, weights, kv):
    rng, context, seen = random.Random(weights + kv), 200, Counter()
    common = {"weights": weights, "kv": kv, "ctx_len": context}
    with ExitStack() as opened:

        def runner_with(**options):
            runner, info = open_runner(tiny_llama, **common, **options)
            runner = opened.enter_context(runner)
            fitted = [read_adapter(adapters[name], info) for name in "ac"]
            return runner, [LoadedAdapter(runner.load_adapter(a), a.digest) for a in fitted]

        alone, loaded = runner_with(threads=1)
        jobs = random_jobs(rng, 12, context, [None, *loaded])
        solo = run_solo(alone, jobs)
        for drafter in (None, LookupDrafter(), ModelDrafter(alone, 0.05, VOCAB)):
            runner, _ = runner_with(threads=rng.randint(1, 3), max_batch=rng.randint(3, 9))
            if drafter is None or rng.random() < 0.5:
                runner.limits = replace(runner.limits, page_count=8)
            batcher = Batcher(
                runner,
                prefill_chunk=rng.choice([3, 17, 32, 256]),
                memory=MemoryManager(runner.limits, 1000),
                speculator=drafter and Speculator(drafter, runner.limits, 8),
            )
            for _cold_then_warm in range(2):
                assert_same(run_schedule(batcher, jobs, context, rng, cancel_chance=0.003), solo)
            seen.update(asdict(batcher.counts), preemptions=batcher.scheduler.preemptions)
    assert min(seen.values()) > 0, seen


@pytest.mark.parametrize("chunk", [1, 8])
def test_chunking_changes_nothing_up_to_a_full_context(tiny_llama, chunk):
    tokens, sampling = list(range(40, 73)), Sampling(max_tokens=100, ignore_eos=True)
    lengths = [1, 7, 8, 9, 31, 32]
    with LLM(tiny_llama, ctx_len=32, prefill_chunk=chunk, **EXACT) as llm:
        for n, result in zip(
            lengths, llm.generate([tokens[:n] for n in lengths], sampling), strict=True
        ):
            assert result.token_ids == reference_greedy(tiny_llama, tokens[:n], 32 - n)
            assert (result.finish_reason, result.prompt_tokens) == ("length", n)
        assert_logits_match(llm.logits(tokens[:32]), reference_logits(tiny_llama, tokens[:32]))
        for prompt, message in (([], "empty"), (tokens, "33 tokens.*32")):
            with pytest.raises(RequestError, match=message):
                llm.generate([prompt], sampling)


def test_a_context_beyond_learned_positions_is_refused(tiny_gpt2):
    with pytest.raises(QilnError, match=r"2048.*256|256.*2048"):
        LLM(tiny_gpt2, ctx_len=2048)


def test_a_misspelt_keyword_is_refused_before_any_work():
    with pytest.raises(OptionError, match="did you mean prefix_cache"):
        LLM("never/opened", prefix_cash=False)


def test_gpt2_streams_a_run_of_one_character_whole():
    with LLM("openai-community/gpt2", threads=1, ctx_len=128) as llm:
        for character in ("\U0001f600", "\u732b"):
            texts = []
            for count in range(1, 9):
                pieces = list(llm.stream(character * 12, Sampling(max_tokens=count)))
                (result,) = llm.generate(character * 12, Sampling(max_tokens=count))
                assert "".join(piece.text for piece in pieces) == result.text
                assert llm.tokenizer.decode(result.token_ids) in (
                    result.text,
                    f"{result.text}\ufffd",
                )
                texts.append(result.text)
            assert set("".join(texts)) == {character} and texts[0] == ""


@pytest.mark.parametrize("count", [1, 3, 9])
def test_each_row_of_a_mixed_batch_is_its_solo_run(tiny_llama, adapters, count):
    prompts = [list(range(n, 2 * n + 3)) for n in range(count)]
    names = (["a", None, "c", "b"] * 3)[:count]
    with LLM(tiny_llama, max_batch=4, adapters=adapters, threads=2) as llm:
        batch = llm.generate(prompts, SCORED, names)
    for prompt, name, result in zip(prompts, names, batch, strict=True):
        with LLM(tiny_llama, adapters={name: adapters[name]} if name else None, threads=1) as alone:
            assert bits(result) == bits(alone.generate([prompt], SCORED, name)[0])
            assert (bits(result) == bits(alone.generate([prompt], SCORED)[0])) == (name is None)


def test_the_prefix_cache_follows_an_adapters_content_not_its_name(tiny_llama, adapters):
    prompt = list(range(100))
    with LLM(tiny_llama, adapters=adapters, prefix_cache=False, **EXACT) as llm:
        cold = {name: bits(llm.generate([prompt], SCORED, name)[0]) for name in (*adapters, None)}
    assert cold["a"][0] == reference_greedy(tiny_llama, prompt, 10, adapters["a"])
    with LLM(tiny_llama, adapters={"A": adapters["a"], "B": adapters["b"]}, **EXACT) as llm:

        def check(name, content, cached):
            (result,) = llm.generate([prompt], SCORED, name)
            assert (bits(result), result.cached_tokens) == (cold[content], cached)

        check("A", "a", 0), check("B", "b", 0), check(None, None, 0), check("A", "a", 96)
        llm.load_adapter("A", adapters["c"])
        check("A", "c", 0)
        llm.load_adapter("again", adapters["a"])
        check("again", "a", 96)


def test_a_failed_load_leaves_the_old_adapter_in_place(tiny_llama, tiny_gpt2, adapters, tmp_path):
    with LLM(tiny_llama, adapters={"a": adapters["a"]}, threads=1) as llm:
        before = llm.logits([1, 2], "a")
        with pytest.raises(AdapterError):
            llm.load_adapter("a", tiny_adapter(tiny_gpt2, tmp_path))
        with pytest.raises(AdapterError, match="'b'; the loaded ones are a"):
            llm.unload_adapter("b")
        assert llm.adapters == ("a",) and np.array_equal(llm.logits([1, 2], "a"), before)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_speculation_changes_no_bit(tiny_llama, tmp_path, temperature):
    sampling = Sampling(
        max_tokens=80, ignore_eos=True, logprobs=2, temperature=temperature, seed=1,
        logit_bias={7: 12, 8: 12},
    )  # fmt: skip
    with LLM(tiny_llama, threads=1) as llm:
        (want,) = llm.generate([[7, 8] * 5], sampling)
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    for speculate in ("lookup", tiny_checkpoint(tmp_path / "draft", **small)):
        with LLM(tiny_llama, threads=1, speculate=speculate) as llm:
            assert bits(llm.generate([[7, 8] * 5], sampling)[0]) == bits(want)
            assert llm.stats().drafted_tokens > 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_open_its_own_llm(tiny_llama):
    with LLM(tiny_llama, threads=2) as llm:
        want = bits(llm.generate("hi", SCORED)[0])
        if (child := os.fork()) == 0:
            same = False
            try:
                signal.alarm(30)
                llm.close()
                with LLM(tiny_llama, threads=2) as own:
                    same = bits(own.generate("hi", SCORED)[0]) == want
            finally:
                os._exit(not same)
        assert os.waitpid(child, 0)[1] == 0
        assert bits(llm.generate("hi", SCORED)[0]) == want


def test_adapters_are_baked_in_on_a_fixed_shape_target(tiny_llama, adapters):
    prompts, names = [[1, 2, 3], [4] * 20, [5]], ["a", None, "b"]
    with LLM(tiny_llama, target="onnxruntime", adapters=adapters, ctx_len=40, max_batch=2) as llm:
        results = llm.generate(prompts, SCORED, names)
        with pytest.raises(AdapterError, match="export"):
            llm.unload_adapter("a")
    for prompt, name, result in zip(prompts, names, results, strict=True):
        assert result.token_ids == reference_greedy(tiny_llama, prompt, 10, adapters.get(name))


def test_a_live_adapter_does_not_meet_the_kv_of_its_exported_copy(tiny_llama, tmp_path):
    adapter, prompt = tiny_adapter(tiny_llama, tmp_path, dtype="bfloat16"), list(range(70))
    with LLM(export(tiny_llama, adapters={"baked": adapter}), weights="int8", threads=1) as llm:
        llm.load_adapter("live", adapter)
        (cold,) = llm.generate(prompt, SCORED, "live")
        llm.clear_prefix_cache()
        llm.generate(prompt, SCORED, "baked")
        (after,) = llm.generate(prompt, SCORED, "live")
    assert (after.cached_tokens, after.logprobs) == (0, cold.logprobs)
