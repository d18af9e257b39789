"""Finding the greatest logits from the high halves of the head."""

import numpy as np
import pytest

import qiln
from qiln import _native
from qiln.engine.sampling.rules import Rulebook
from qiln.engine.sampling.sampler import Sampler
from qiln.info import TokenRules
from qiln.runner import Chunk
from tests.cpu.native import every_isa, pack
from tests.cpu.test_rotated import rotation
from tests.support.checkpoints import tiny_checkpoint

OUTPUTS = 1000


def head(x, weights, isa, adjust=None, bias=None, mean_row=None):
    """A function of the rows of `x` to take, and of top_k, that gives their logits."""
    width = x.shape[1]
    table = pack(x, "float32")
    program = _native.Program(np.concatenate([table, pack(weights, "q8_split")]))
    program.add("Matrix", {"offset": 0, "format": "float32", "outputs": len(x), "inputs": width})
    fields = {"format": "q8_split", "column_scales": [1] * width, "mean_row": mean_row}
    program.add("Matrix", {"offset": len(table), "outputs": OUTPUTS, "inputs": width, **fields})
    program.add("Buffer", {"width": width})
    program.add("Buffer", {"width": OUTPUTS})
    program.add("Embed", {"out": 0, "matrix": 0, "site": 0})
    program.add("SelectRows", {"buffers": [0]})
    first = {"matrix": 1, "site": 1, "bias": bias}
    program.add("Project", {"x": 0, "branches": [{"out": 1, "first": first}]})
    if adjust:
        program.add("Adjust", {"x": 1, "out": 1, **adjust})

    def logits(rows, top_k, groups=()):
        model = _native.Model(program, 1, isa, [(2, [])], True, "float32", 1)
        model.set_shortlist(np.array(groups, np.int32))
        result = np.empty((len(rows), 1024), np.float32)
        model.step([Chunk(rows, 0, [0], wanted=len(rows), top_k=top_k)], [None], [result])
        return result[:, :OUTPUTS]

    return logits


def assert_same_top(got, wanted, k):
    for rough, exact in zip(got, wanted, strict=True):
        least = np.sort(exact)[-k]
        assert np.array_equal(rough >= least, exact >= least)
        assert np.array_equal(rough[exact >= least], exact[exact >= least])


@every_isa
@pytest.mark.parametrize("width", [40, 512])
@pytest.mark.parametrize("adjust", [None, {"scale": 0.3, "soft_cap": 30.0}])
def test_the_top_logits_are_exact_and_most_others_are_not_finished(isa, width, adjust):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((OUTPUTS, width), "f4") * 4 / width**0.5
    x = np.stack([weights[rng.choice(OUTPUTS, 3)].sum(axis=0) for _ in range(9)]) * 3
    extras = (rng.standard_normal(n).tolist() for n in (OUTPUTS, width))
    logits = head(x, weights, isa, adjust, *extras)
    wanted = logits(range(9), 0)
    for rows, k in (1, 1), (3, 2), (5, 1), (9, 1), (9, 16):
        got = logits(range(rows), k)
        assert_same_top(got, wanted[:rows], k)
        if rows > 5 and isa.startswith("avx512"):  # where the whole head is faster
            assert np.array_equal(got, wanted[:rows])
        else:
            assert k > 2 or (got != wanted[:rows]).mean() > 0.5


@every_isa
def test_the_top_of_a_shortlist_is_exact_though_greater_logits_lie_outside_it(isa):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((OUTPUTS, 512), "f4") * 4 / 512**0.5
    x = np.stack([weights[[40, 100, 999]].T @ np.float32([9, 3, 4 - 2 * i]) for i in range(3)])
    groups = [0, *range(3, 20, 2), 31]
    listed = np.flatnonzero(np.isin(np.arange(OUTPUTS) // 32, groups))
    logits = head(x, weights, isa)
    wanted = logits(range(3), 0)
    assert not np.isin(wanted.argmax(axis=1), listed).any()
    for k in 1, 4:
        got = logits(range(3), k, groups)[:, listed]
        assert_same_top(got, wanted[:, listed], k)
        assert k > 1 or (got != wanted[:, listed]).mean() > 0.5


@every_isa
def test_a_logit_that_wins_by_its_low_halves_alone_is_found(isa):
    """The input is what the high halves leave of one row: the case in which the bound is met."""
    rng = np.random.default_rng(0)
    levels = rng.integers(-48, 48, (OUTPUTS, 128))
    levels[:, 0] = 127
    x = levels[700] % 16 - 7.5
    x[0] = 0
    weights, x = ((each @ rotation(128).T).astype("f4") for each in (levels, x[None]))
    bias = -head(x, weights, isa)([0], 0)[0]
    bias[700] += 1
    assert head(x, weights, isa, bias=bias.tolist())([0], 1).argmax() == 700


@pytest.mark.parametrize("adjust", [{"soft_cap": 0.5}, {"scale": -1.0}, {"bounds": [-1.0, 1.0]}])
def test_what_follows_the_head_cannot_bring_an_unfinished_logit_to_the_top(adjust):
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal((n, 64), "f4") for n in (4, OUTPUTS))
    logits = head(x, weights, _native.instruction_sets()[0], adjust)
    assert_same_top(logits(range(4), 1), logits(range(4), 0), 1)


def test_a_row_that_overflows_is_all_nan():
    x = np.float32([[1] * 40, [3e38] * 40])
    weights = np.random.default_rng(0).standard_normal((OUTPUTS, 40), "f4")
    got = head(x, weights, _native.instruction_sets()[0])([0, 1], 1)
    assert np.isfinite(got[0]).all() and np.isnan(got[1]).all()


@pytest.mark.parametrize(
    ("settings", "rules", "needed"),
    [
        ({}, None, 1),
        ({"temperature": 1, "top_k": 20, "top_p": 0.9}, None, 20),
        ({"temperature": 1, "top_p": 0.9}, None, 0),
        ({"min_tokens": 3}, TokenRules(suppress_tokens=(5, 6)), 4),
        ({}, TokenRules(no_repeat_ngram_size=2), 0),
        ({"logit_bias": {3: 5}}, None, 0),
        ({"repetition_penalty": 1.1}, None, 0),
        ({"presence_penalty": 1}, None, 0),
    ],
)
def test_a_sampler_asks_for_every_logit_that_could_decide(settings, rules, needed):
    book = rules and Rulebook(rules, 100)
    assert Sampler(qiln.Sampling(**settings), [1], None, [2], book).logits_needed == needed


def test_replies_are_those_of_the_whole_head(tmp_path, monkeypatch):
    folder = tiny_checkpoint(tmp_path / "model", "llama", vocab_size=2048)
    prompts, screened = [[5, 60, 170], [8, 290]], []
    with qiln.LLM(folder, weights="q6", threads=2, prefix_cache=False) as llm:
        step = llm.runner.step
        monkeypatch.setattr(llm.runner, "step", lambda c: screened.append(c[0].top_k) or step(c))
        for settings in {}, {"temperature": 2, "top_k": 5, "seed": 1}:
            replies = []
            for logprobs in None, 0:
                sampling = qiln.Sampling(
                    max_tokens=20, ignore_eos=True, logprobs=logprobs, **settings
                )
                replies.append([each.token_ids for each in llm.generate(prompts, sampling)])
                assert set(screened) == {settings.get("top_k", 1) if logprobs is None else 0}
                screened.clear()
            assert replies[0] == replies[1]
