"""What every registered family must do. A new entry in FAMILIES is tested with no edit here."""

from itertools import zip_longest

import numpy as np
import pytest

from qiln import Sampling
from qiln.errors import UnsupportedError
from qiln.models import FAMILIES, translate
from tests.models.editing import read_config
from tests.models.stepping import (
    IDS,
    TARGETS,
    adapter_on_every_layer,
    assert_steps_match,
    chunk_of,
    open_model,
)
from tests.support.checkpoints import BOS, tiny_checkpoint, tiny_multimodal
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    mean_kl,
    reference_logits,
    reference_model,
)

TEXTS = np.random.default_rng(3).integers(0, BOS, (6, 60)).tolist()
# Families that are found only inside a wrapper. The other two are qwen2 and qwen3, renamed.
WRAPPED = {
    "mistral4": "mistral3",
    "muse_glimmer_text": "muse_glimmer",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
}


@pytest.fixture(scope="module", params=[*FAMILIES, *WRAPPED])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    place = tmp_path_factory.mktemp(family)
    if family in WRAPPED:
        return tiny_multimodal(place, WRAPPED[family], family, tokenizer=False)
    return tiny_checkpoint(place, family, tokenizer=False)


@pytest.fixture(scope="module")
def want(folder):
    return reference_logits(folder, IDS[:36])


@pytest.fixture(scope="module")
def adapter(folder, tmp_path_factory):
    return adapter_on_every_layer(folder, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def want_adapted(folder, adapter, want):
    adapted = reference_logits(folder, IDS[:36], adapter)
    assert_logits_differ(adapted, want)
    return adapted


@pytest.mark.parametrize("target", TARGETS)
def test_chunked_prefill_and_cached_decode_match_transformers(folder, want, target):
    with open_model(folder, target) as llm:
        assert_steps_match(llm, want)


@pytest.mark.parametrize(("weights", "limit"), [(None, 0.02), ("int8", 0.03)])
def test_rounded_weights_stay_close(folder, weights, limit):
    """It takes many rows, since the few whose experts change hold most of a sparse model's KL."""
    with open_model(folder, weights=weights, kv=None, prefill_chunk=64) as llm:
        got = np.concatenate([llm.logits(ids) for ids in TEXTS])
    wanted = np.concatenate([reference_logits(folder, ids) for ids in TEXTS])
    assert 1e-9 < mean_kl(wanted, got) <= limit  # none would mean that nothing was rounded


def test_mxint8_kv_is_transformers_with_its_cache_so_rounded(folder, want, monkeypatch):
    import torch
    from transformers import Cache

    def rounded(x):
        blocks = x.split(32, -1)
        steps = [torch.exp2(each.abs().amax(-1, True).log2().floor() - 6) for each in blocks]
        pairs = zip(blocks, steps, strict=True)
        return torch.cat([(b / step).round().clamp(-127, 127) * step for b, step in pairs], -1)

    def update(self, keys, values, *args, plain=Cache.update, **more):
        return plain(self, rounded(keys), rounded(values), *args, **more)

    def update_index(self, keys, *args, plain=Cache.update_compressed_states, **more):
        return plain(self, rounded(keys), *args, **more)

    monkeypatch.setattr(Cache, "update", update)
    monkeypatch.setattr(Cache, "update_compressed_states", update_index)
    with torch.no_grad():
        wanted = reference_model(folder)(torch.tensor([IDS[:36]]), use_cache=True).logits[0].numpy()
    with open_model(folder, kv="mxint8") as llm:
        got = llm.logits(IDS[:36])
    assert mean_kl(wanted, got) <= min(0.002, mean_kl(want, got) / 2)


@pytest.mark.parametrize(("weights", "kv"), [(None, None), ("int8", "mxint8")])
def test_a_mixed_batch_gives_each_sequence_the_bits_of_its_solo_run(folder, weights, kv):
    sequences, chunk_sizes = [IDS[:40], IDS[5:18], IDS[30:54]], [7, 1, 3]
    with open_model(folder, weights=weights, kv=kv, max_batch=3, prefill_chunk=64) as llm:
        runner = llm.runner

        def chunks(index, size):
            ids = sequences[index]
            pieces = [(start, ids[start : start + size]) for start in range(0, len(ids), size)]
            return [
                (index, chunk_of(runner, index, piece, at, wanted=len(piece)))
                for at, piece in pieces
            ]

        batched = [[] for _ in sequences]
        for step in zip_longest(*(chunks(*each) for each in enumerate(chunk_sizes))):
            step = [each for each in step if each]
            rows = iter(runner.step([chunk for _, chunk in step]).logits)
            for index, chunk in step:
                batched[index] += [next(rows) for _ in chunk.tokens]
        for index, rows in enumerate(batched):
            ((_, whole),) = chunks(index, 64)
            np.testing.assert_array_equal(rows, runner.step([whole]).logits)


def test_a_cached_prefix_changes_nothing(folder):
    sampling = Sampling(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0)
    with open_model(folder, prefill_chunk=32) as llm:
        first, again = (llm.generate([IDS[:40]], sampling)[0] for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens) == (0, 32)
    assert (again.token_ids, again.logprobs) == (first.token_ids, first.logprobs)


def test_a_live_adapter_matches_peft(folder, adapter, want_adapted):
    with open_model(folder) as llm:
        llm.load_adapter("tuned", adapter)
        got = llm.logits(IDS[: len(want_adapted)], adapter="tuned")
    assert_logits_match(got, want_adapted)


@pytest.mark.parametrize("target", ["onnxruntime", "torch", "qaic"])
@pytest.mark.usefixtures("qaic_sdk")
def test_an_exported_adapter_and_its_base_both_match(folder, adapter, want, want_adapted, target):
    layers = translate(read_config(folder)).spec.layers
    lacking = any(
        each.recurrent or (each.attention and each.attention.query_growth) for each in layers
    )
    if target == "qaic" and lacking:
        with pytest.raises(
            UnsupportedError, match=r"(Convolve|Repeat|ScaleByPosition), which the qaic"
        ):
            open_model(folder, target)
        return
    with open_model(folder, target, adapters={"tuned": adapter}) as llm:
        assert_steps_match(llm, want_adapted[:24], adapter=1)
        assert_steps_match(llm, want[:24])


def test_settings_left_out_take_the_defaults_of_transformers(family):
    from transformers import AutoConfig

    given = {"head_dim": 128} if family == "glm4_moe" else {}  # its default would rotate 21 columns
    spelt_out = AutoConfig.for_model(family, **given).to_dict()
    configs = {"model_type": family, **given}, spelt_out
    if family in WRAPPED:
        wrapper = {"model_type": WRAPPED[family], "tie_word_embeddings": True}  # it decides that
        configs = ({**wrapper, "text_config": each} for each in configs)
    left_out, stated = (translate(config).spec for config in configs)
    assert left_out == stated
