"""A model of two graphs, with further inputs and outputs, on every target, against transformers."""

from contextlib import closing, contextmanager
from itertools import pairwise

import numpy as np
import pytest

from qiln import pipeline
from qiln.errors import PackageError, RequestError, UnsupportedError
from qiln.graph.reader import read_onnx
from qiln.options import Options
from qiln.runner import Chunk
from qiln.targets import get_target
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import assert_logits_differ, assert_logits_match, logit_error
from tests.support.two_graphs import (
    export_with_tower,
    reference_decoder,
    reference_tower,
    source_rows,
)
from tests.targets.platforms import CHUNK, CPU, CTX_LEN, EVERY, random_ids

WIDTH = 64
every_platform = pytest.mark.parametrize("platform", EVERY, indirect=True, scope="module")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("two-graphs") / "with-tower", tokenizer=False)


@pytest.fixture(scope="module")
def export(checkpoint):
    return export_with_tower(checkpoint, checkpoint.parent / "export", continuous_batching=True)


@contextmanager
def opened(export, platform, graph=None, **changes):
    sizes = {"weights": "exact", "ctx_len": CTX_LEN, "prefill_chunk": CHUNK, "max_batch": 2}
    package, options = pipeline.prepare(export, Options.parse(**sizes | platform.options | changes))
    with closing(get_target(options.target).open(package, options, graph)) as runner:
        yield runner


def with_span(length, start, stop):
    """A text's inputs. The span's tokens see each other, and two by two they share a position."""
    own, rows = np.arange(length), np.zeros((length, WIDTH), np.float32)
    inside = (start <= own) & (own < stop)
    rows[inside] = reference_tower(source_rows(stop - start), WIDTH)
    return {
        "rows": rows,
        "row_mask": inside,
        "rotary_positions": np.cumsum(~inside | ((own - start) % 2 == 0)) - 1,
        "visible_until": np.where(inside, stop - 1, own),
    }


def expected(checkpoint, ids, inputs):
    mask = inputs.get("row_mask")
    rows = None if mask is None else {int(mask.argmax()): inputs["rows"][mask]}
    positions, seen = inputs.get("rotary_positions"), inputs.get("visible_until")
    return reference_decoder(checkpoint, ids, rows, positions, seen)


def test_each_input_changes_the_reference(checkpoint):
    ids, inputs = random_ids(20), with_span(20, 5, 11)
    want = expected(checkpoint, ids, inputs)[0][11:]
    for name in ("row_mask", "rotary_positions", "visible_until"):
        fewer = {key: each for key, each in inputs.items() if key != name}
        assert_logits_differ(expected(checkpoint, ids, fewer)[0][11:], want)


@every_platform
def test_the_second_graph_runs_by_its_name(platform, export):
    with opened(export, platform, "tower") as runner:
        for count in (48, 5):
            source = source_rows(count)
            chunk = Chunk([0] * count, 0, [], wanted=count, inputs={"rows": source})
            (name, rows), *others = runner.step([chunk]).outputs.items()
            assert (name, others) == ("hidden", [])
            platform.assert_logits(rows, reference_tower(source, WIDTH))


@every_platform
def test_a_span_runs_beside_plain_text(platform, checkpoint, export):
    """The span lies across the end of the first prefill run, which must stop short of it."""
    ids, inputs = random_ids(20), with_span(20, CHUNK - 3, CHUNK + 3)
    wants = expected(checkpoint, ids, inputs), expected(checkpoint, ids, {})
    with opened(export, platform) as runner:
        pages = runner.limits.page_count // 2
        texts = (
            Chunk(ids, 0, range(pages), wanted=6, inputs=inputs),
            Chunk(ids, 0, range(pages, 2 * pages), wanted=6),
        )
        runner.step([text.part(0, 2) for text in texts])
        outputs = runner.step([text.part(2, 20) for text in texts]).outputs
    for index, name in enumerate(("logits", "hidden")):
        platform.assert_logits(outputs[name], np.concatenate([x[index][-6:] for x in wants]))


@pytest.mark.parametrize("platform", EVERY[1:3], indirect=True, scope="module")
def test_a_cacheless_graph_takes_spans(platform, checkpoint, tmp_path):
    export = export_with_tower(checkpoint, tmp_path, kv_cache=False)
    ids, inputs = random_ids(14), with_span(14, 3, 9)
    text = Chunk(ids, 0, [1], wanted=3, inputs=inputs)
    with opened(export, platform, prefill_chunk=CTX_LEN) as runner:
        runner.step([text.part(0, 10)])
        got = runner.step([text.part(10, 14)]).logits
    platform.assert_logits(got, expected(checkpoint, ids, inputs)[0][-3:])


@pytest.mark.parametrize(("weights", "kv"), [("exact", "float32"), (None, None), ("q8", "q8")])
def test_a_long_span_has_the_same_bits_in_any_chunks(checkpoint, export, weights, kv):
    """It lies across pages, and across the ranges that attention sums apart."""
    ids, inputs = random_ids(170), with_span(170, 100, 145)
    text = Chunk(ids, 0, range(6), wanted=170, inputs=inputs)
    sizes = {"ctx_len": 192, "prefill_chunk": 192, "threads": 2}
    with opened(export, CPU, weights=weights, kv=kv, **sizes) as runner:
        whole = runner.step([text]).logits
        cuts = [0, 7, 99, 145, 146, 170]
        parts = [runner.step([text.part(*cut)]).logits for cut in pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    if weights == "exact":
        assert_logits_match(whole, expected(checkpoint, ids, inputs)[0])


def test_the_default_format_packs_the_second_graph(export):
    source = source_rows(20)
    with opened(export, CPU, "tower", weights=None) as runner:
        rows = runner.step([Chunk([0] * 20, 0, [], wanted=20, inputs={"rows": source})])
    assert 0 < logit_error(rows.outputs["hidden"], reference_tower(source, WIDTH)) < 0.05


@pytest.mark.parametrize("platform", EVERY[:2], indirect=True, scope="module")
def test_inputs_that_cannot_be_honoured_are_refused(platform, export):
    text = Chunk(random_ids(20), 0, [0], inputs=with_span(20, 2, 8))
    with opened(export, platform) as runner:
        with pytest.raises(RequestError, match="'decoder' has no input token_type_ids"):
            runner.step([Chunk([1], 0, [0], inputs={"token_type_ids": np.ones(1)})])
        with pytest.raises(RequestError, match=r"sees beyond its chunk|two-way span"):
            runner.step([text.part(0, 5)])
    with pytest.raises(UnsupportedError, match="no graph 'vision'; it has decoder, tower"):
        opened(export, platform, "vision").__enter__()


def test_the_graphs_of_an_export_share_one_data_file(checkpoint, export, tmp_path):
    files = sorted(path.name for path in export.parent.glob("model*"))
    assert files == ["model.onnx", "model.onnx.data", "model.tower.onnx"]
    assert list(read_onnx(export).ops) == ["decoder", "tower"]
    other = export_with_tower(checkpoint, tmp_path)
    other.with_name("model.tower.onnx").write_bytes(export.with_name(files[2]).read_bytes())
    with pytest.raises(PackageError, match="belongs to another export"):
        read_onnx(other)
