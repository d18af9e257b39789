"""What every registered family must do. A new entry in FAMILIES is tested with no edit here."""

import shutil
from itertools import zip_longest

import numpy as np
import pytest

from qiln.errors import UnsupportedError
from qiln.models import FAMILIES, translate
from qiln.models.spec import ExpertsSpec
from tests.models.editing import edit_config, read_config
from tests.models.stepping import (
    IDS,
    TARGETS,
    adapter_on_every_layer,
    assert_steps_match,
    chunk_of,
    open_model,
)
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    mean_kl,
    reference_logits,
)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp(family), family, tokenizer=False)


@pytest.fixture(scope="module")
def smooth_folder(folder, tmp_path_factory):
    """The model with every expert chosen, so that rounding cannot tip a near tie between two.

    Random experts have nothing in common, so one such flip would drown what the format costs.
    The tests with exact weights check the choice of experts.
    """
    mlps = (layer.mlp for layer in translate(read_config(folder)).spec.layers)
    counts = [mlp.count for mlp in mlps if isinstance(mlp, ExpertsSpec)]
    if not counts:
        return folder
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("smooth") / "model")
    return edit_config(copy, num_experts_per_tok=counts[0])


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


@pytest.mark.parametrize(
    ("formats", "limit"),
    [({"weights": "mxfp6"}, 0.03), ({"kv": "mxint8"}, 0.002)],
    ids=["mxfp6", "mxint8"],
)
def test_quantised_formats_stay_close(smooth_folder, formats, limit):
    with open_model(smooth_folder, **formats) as llm:
        divergence = mean_kl(reference_logits(smooth_folder, IDS[:36]), llm.logits(IDS[:36]))
    assert 1e-7 < divergence <= limit  # next to none would mean that nothing was quantised


def test_a_mixed_batch_gives_each_sequence_the_bits_of_its_solo_run(folder):
    sequences, chunk_sizes = [IDS[:40], IDS[5:18], IDS[30:54]], [7, 1, 3]
    options = {"weights": "mxfp6", "kv": "mxint8", "max_batch": 3, "prefill_chunk": 64}
    with open_model(folder, **options) as llm:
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
        with pytest.raises(UnsupportedError, match=r"(Convolve|ScaleByPosition), which the qaic"):
            open_model(folder, target)
        return
    with open_model(folder, target, adapters={"tuned": adapter}) as llm:
        assert_steps_match(llm, want_adapted[:24], adapter=1)
        assert_steps_match(llm, want[:24])


def test_settings_left_out_take_the_defaults_of_transformers(family):
    from transformers import AutoConfig

    spelt_out = AutoConfig.for_model(family).to_dict()
    assert translate({"model_type": family}).spec == translate(spelt_out).spec
