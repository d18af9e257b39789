"""A source's keys and values: made once, bounded, and never those of another source."""

import gc
import threading
from dataclasses import replace

import numpy as np
import pytest

from qiln import LLM, Sampling
from qiln.errors import RequestError, UnsupportedError
from qiln.prompt import Prompt, Source
from qiln.runner import Chunk, SourceKv
from tests.support.encoder_decoders import features, source_of
from tests.targets.platforms import CPU, random_ids

FEW = Sampling(max_tokens=6, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def llm(whisper):
    with LLM(whisper, threads=2, max_batch=3) as llm:
        yield llm


def test_the_encoder_runs_once_for_as_long_as_the_source_is_held(llm):
    runs = []
    source = source_of(features(), runs)
    llm.generate([Prompt([1], source=source), Prompt([2], source=source)], FEW)
    llm.generate([Prompt([3], source=source)], FEW)
    assert len(runs) == 1
    llm.generate([Prompt([3], source=source_of(features(1)))], FEW)
    del source
    gc.collect()
    llm.generate([Prompt([3], source=source_of(features(), runs))], FEW)
    assert len(runs) == 2


def test_cached_pages_serve_only_their_own_source(llm):
    tokens = random_ids(70)
    first, again, other = (
        llm.generate([Prompt(tokens, source=source_of(features(seed)))], FEW)[0]
        for seed in (2, 2, 3)
    )
    assert (first.cached_tokens, again.cached_tokens, other.cached_tokens) == (0, 64, 0)
    assert first.logprobs == again.logprobs != other.logprobs


def test_results_do_not_depend_on_company_or_instruction_set(llm, whisper, monkeypatch):
    prompts = [Prompt(random_ids(1 + 11 * n), source=source_of(features(n))) for n in range(7)]
    together = llm.generate(prompts, FEW)
    monkeypatch.setenv("QILN_ISA", "portable")
    with LLM(whisper, threads=1, prefill_chunk=5, speculate="lookup") as other:
        assert other.runner.instruction_set == "portable"
        alone = [other.generate([prompt], FEW)[0] for prompt in prompts]
    assert [x.logprobs for x in together] == [x.logprobs for x in alone]


def test_one_clients_sources_are_decoded_together_a_batch_at_a_time(llm):
    memory, seen = llm._batcher.spans.memory, []

    def watched(source):
        def inputs():
            seen.append((llm.stats().steps, len(memory._known)))
            return source.inputs()

        return replace(source, inputs=inputs)

    llm.clear_prefix_cache()
    prompts = [Prompt([1], source=watched(source_of(features(10 + n)))) for n in range(12)]
    before = llm.stats().steps
    llm.generate(prompts, FEW)
    assert [steps - before for steps, _ in seen] == [6 * (n // 3) for n in range(12)]
    assert max(held for _, held in seen) <= 4


def test_others_go_on_while_the_encoder_runs(llm):
    ready, slow, may_end = source_of(features(4)), source_of(features(5)), threading.Event()
    llm.generate([Prompt([1], source=ready)], FEW)
    blocked = replace(slow, inputs=lambda: may_end.wait(60) and slow.inputs())
    waiting = llm.submit(Prompt([1], source=blocked), FEW)
    try:
        assert len(llm.generate([Prompt([2], source=ready)], FEW)[0].token_ids) == 6
        assert not waiting.unread()
    finally:
        may_end.set()
    assert len(waiting.result().token_ids) == 6


def test_a_bad_source_fails_alone(llm):
    spoilt = features()
    spoilt[3, 40] = np.nan
    bad, good = llm.submit_all(
        [Prompt([1], source=source_of(x)) for x in (spoilt, features())], FEW
    )
    with pytest.raises(RequestError, match="not finite"):
        bad.result()
    assert len(good.result().token_ids) == 6


def test_prompts_that_do_not_suit_the_model(llm, tiny_llama):
    with pytest.raises(UnsupportedError, match="transcribe"):
        llm.generate("hello")
    with pytest.raises(RequestError, match="takes up to 150"):
        llm.generate([Prompt([1], source=Source("encoder", 151, "", dict))])
    with CPU.open(tiny_llama) as plain, pytest.raises(RequestError, match="has no encoder"):
        plain.generate([Prompt([1], source=source_of(features()))])


@pytest.mark.parametrize("source", [None, SourceKv(150, np.zeros(64, np.uint8))])
def test_the_runner_reads_no_source_that_does_not_fit(llm, source):
    with pytest.raises(RequestError, match="source that fits"):
        llm.runner.step([Chunk([1], 0, [0], source=source)])
