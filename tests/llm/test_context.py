"""With no options, the context is the model's own, as far as memory allows."""

import pytest

from qiln import LLM, Sampling
from qiln.engine.sampling import settings
from qiln.targets.cpu import machine
from tests.models.editing import edit_config
from tests.support.checkpoints import VOCAB, tiny_checkpoint
from tests.support.fake_runner import FakeRunner, fake_llm

TRAINED = 2**17
IDS = [3 + (7 * n) % (VOCAB - 3) for n in range(9000)]
SMALL = {"weights": "exact", "threads": 1}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return tiny_checkpoint(folder, "llama", tokenizer=False, max_position_embeddings=TRAINED)


def test_a_long_prompt_runs_and_a_short_one_keeps_its_bits_and_package(long_model):
    with LLM(long_model, **SMALL) as llm, LLM(long_model, ctx_len=4096, **SMALL) as short:
        assert llm.ctx_len == TRAINED and llm.package.folder == short.package.folder
        assert llm.logits(IDS[:40]).tobytes() == short.logits(IDS[:40]).tobytes()
        assert llm.generate([IDS], Sampling(max_tokens=1))[0].prompt_tokens == 9000
        assert llm._batcher.memory.pages.slots.touched == -(-9000 // llm.limits.page_size)


def test_memory_shortens_the_context(long_model, monkeypatch):
    with LLM(long_model, **SMALL) as llm:
        each = len(llm.runner.memory("page", 0)) // llm.limits.page_size
        weights = (llm.package.folder / "weights.bin").stat().st_size
    with LLM(long_model, kv_memory=10_300 * each, **SMALL) as llm:
        assert llm.ctx_len == 10_240
    for tokens, want in ((41_000, 20_480), (5000, 4096)):  # half of what is spare, or the least
        monkeypatch.setattr(machine, "total_memory", lambda n=tokens: weights + n * each)
        with LLM(long_model, **SMALL) as llm:
            assert llm.ctx_len == want


def test_longrope_keeps_its_short_factors(tmp_path):
    tiny_checkpoint(tmp_path, "phi3", tokenizer=False, max_position_embeddings=TRAINED)
    scaling = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    edit_config(
        tmp_path, "rope_parameters", rope_scaling=scaling, original_max_position_embeddings=8192
    )
    with LLM(tmp_path, **SMALL) as llm, LLM(tmp_path, ctx_len=8193, **SMALL) as asked:
        assert llm.ctx_len == 8192
        assert (llm.logits(IDS[:20]) != asked.logits(IDS[:20])).any()


def test_a_reply_without_max_tokens_stops_at_the_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "DEFAULT_MAX_TOKENS", 5)
    with fake_llm(tmp_path) as llm:
        results = llm.generate(
            [[1]] * 3, [Sampling(), Sampling(min_tokens=7), Sampling(max_tokens=9)]
        )
    assert [(len(r.token_ids), r.finish_reason) for r in results] == [
        (n, "length") for n in (5, 7, 9)
    ]


def test_the_prefix_cache_holds_two_of_the_longest_conversations_and_no_more(tmp_path):
    limits = {"ctx_len": 2**17, "page_size": 1024, "page_count": 1024, "max_tokens": 2**14}
    with fake_llm(tmp_path, FakeRunner(**limits)) as llm:
        prompts = [[first, *IDS, *IDS[:2000]] for first in (1, 2, 1, 3, 4, 5)]
        cached = [llm.generate([p], Sampling(max_tokens=1))[0].cached_tokens for p in prompts]
        assert cached[2] == 10_240 and llm._batcher.memory.pages.slots.touched <= 3 * 11
