"""One suite for every target, against transformers. `pytest -m card` runs it on a real card."""

import numpy as np
import pytest

import qiln
from qiln import Sampling
from qiln.runner import Chunk
from tests.support.oracle import assert_logits_differ, reference_logits, reference_model
from tests.targets.platforms import CHUNK, CTX_LEN, EVERY, SLOTS, random_ids

pytestmark = pytest.mark.parametrize("platform", EVERY, indirect=True, scope="module")


def pages_of(runner, sequence):
    count = -(-CTX_LEN // runner.limits.page_size)
    return range(sequence * count, (sequence + 1) * count)


def assert_generates(platform, llm, folder, lengths, budgets, adapters=None, names=None):
    prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    names = names or [None] * len(prompts)
    samplings = [Sampling(max_tokens=budget, ignore_eos=True) for budget in budgets]
    results = llm.generate(prompts, samplings, adapters=names)
    for prompt, budget, name, result in zip(prompts, budgets, names, results, strict=True):
        count = min(budget, CTX_LEN - len(prompt))
        platform.assert_greedy(folder, prompt, result.token_ids, count, name and adapters[name])


class TestLoadedModel:
    @pytest.fixture(scope="class", params=[False, True], ids=["in-step", "continuous"])
    @staticmethod
    def llm(request, platform, tiny_llama, llama_adapters):
        batching = {"continuous_batching": request.param}
        with platform.open(tiny_llama, adapters=llama_adapters, **batching) as llm:
            yield llm

    def test_a_plain_batch(self, platform, llm, tiny_llama):
        assert_generates(platform, llm, tiny_llama, [5] * SLOTS, [10] * SLOTS)

    def test_unequal_prompts_longer_than_a_chunk(self, platform, llm, tiny_llama):
        assert_generates(platform, llm, tiny_llama, [2 * CHUNK + 3, 2, CHUNK + 1], [6] * SLOTS)

    def test_slots_are_refilled_while_others_run(self, platform, llm, tiny_llama):
        lengths, budgets = [20, 3, 8, 1, 17, 9, 7, 16], [1, 14, 4, 7, 2, 9, 3, 5]
        assert_generates(platform, llm, tiny_llama, lengths, budgets)

    def test_mixed_adapters(self, platform, llm, tiny_llama, llama_adapters):
        base = reference_logits(tiny_llama, random_ids(9))
        for adapter in llama_adapters.values():
            assert_logits_differ(reference_logits(tiny_llama, random_ids(9), adapter), base)
        names = ["all", None, "ends", "ends", None, "all", "all"]
        lengths, budgets = [11, 11, 4, 18, 2, 9, 1], [6, 3, 9, 4, 8, 5, 5]
        assert_generates(platform, llm, tiny_llama, lengths, budgets, llama_adapters, names)

    def test_generation_fills_the_context_beside_padding(self, platform, llm, tiny_llama):
        lengths = [CTX_LEN - 1, 3, CTX_LEN - 7, 10, CTX_LEN - 2]
        assert_generates(platform, llm, tiny_llama, lengths, [100, 2, 100, 100, 100])

    def test_logits_of_every_position(self, platform, llm, tiny_llama):
        ids = random_ids(CTX_LEN)
        platform.assert_logits(llm.logits(ids), reference_logits(tiny_llama, ids))

    def test_random_steps_that_end_on_the_last_position(self, platform, llm, tiny_llama):
        """Rows sit idle, pieces are padded, and rejected tokens are run again with new ones."""
        runner, rng = llm.runner, np.random.default_rng(0)
        for round_ in range(4):
            texts = [random_ids(CTX_LEN, SLOTS * round_ + slot) for slot in range(SLOTS)]
            wanted, done = [reference_logits(tiny_llama, text) for text in texts], [0] * SLOTS
            while min(done) < CTX_LEN:
                slot = int(rng.choice([each for each in range(SLOTS) if done[each] < CTX_LEN]))
                start, pages = done[slot], pages_of(runner, slot)
                stop = done[slot] = min(start + int(rng.integers(1, CHUNK)), CTX_LEN)
                if rng.random() < 0.3:
                    runner.step([Chunk([7] * min(4, CTX_LEN - start), start, pages, wanted=0)])
                count = min(int(rng.choice([1, 1, 1, 3])), stop - start)
                chunks = [Chunk(texts[slot][start:stop], start, pages, wanted=count)]
                want = list(wanted[slot][stop - count : stop])
                if done[mate := (slot + 1) % SLOTS] < CTX_LEN and rng.random() < 0.5:
                    at, done[mate] = done[mate], done[mate] + 1
                    chunks.append(Chunk(texts[mate][at : at + 1], at, pages_of(runner, mate)))
                    want.append(wanted[mate][at])
                platform.assert_logits(runner.step(chunks).logits, want)
        llm.clear_prefix_cache()

    def test_kv_equals_the_reference_and_moves_between_slots(self, platform, llm, tiny_llama):
        import torch

        runner, ids = llm.runner, random_ids(CHUNK)
        with torch.no_grad():
            cache = reference_model(tiny_llama)(torch.tensor([ids[:-1]])).past_key_values
        runner.step([Chunk(ids[:-1], 0, pages_of(runner, 0))])
        for layer, want in enumerate(cache.layers):
            keys, values = runner.read_kv(layer, pages_of(runner, 0), CHUNK - 1)
            platform.assert_logits(keys, want.keys[0])
            platform.assert_logits(values, want.values[0])
            runner.write_kv(layer, pages_of(runner, 2), keys, values)
        got = runner.step(
            [Chunk(ids[-1:], CHUNK - 1, pages_of(runner, slot)) for slot in (2, 0)]
        ).logits
        platform.assert_logits(got, reference_logits(tiny_llama, ids)[[-1, -1]])
        llm.clear_prefix_cache()


def test_one_row_and_chunks_of_one_token(platform, tiny_gpt2):
    with platform.open(tiny_gpt2, max_batch=1, prefill_chunk=1) as llm:
        assert_generates(platform, llm, tiny_gpt2, [9, 1], [100, 3])


def test_the_cacheless_graph(platform, tiny_gpt2):
    with platform.open(qiln.export(tiny_gpt2, kv_cache=False), prefill_chunk=CTX_LEN) as llm:
        assert_generates(platform, llm, tiny_gpt2, [CTX_LEN - 3, 1, 9, 4], [100, 4, 2, 3])
        ids = random_ids(6)
        platform.assert_logits(llm.logits(ids), reference_logits(tiny_gpt2, ids))
