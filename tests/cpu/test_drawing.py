"""The native sampler, against transformers' logit warpers."""

import numpy as np
import pytest
import torch
import transformers

from qiln import _native

DRAWS = 6000


def warped(logits, temperature, top_k, top_p, min_p):
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    scores = torch.from_numpy(logits).double()[None]
    for warper in warpers:
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "rules",
    [
        (1.0, 0, 1.0, 0.0),
        (0.7, 5, 1.0, 0.0),
        (2.0, 100, 1.0, 0.0),
        (1.0, 0, 0.6, 0.0),
        (1.0, 0, 0.001, 0.0),
        (1.3, 0, 1.0, 0.05),
        (1.5, 20, 0.8, 0.2),
    ],
)
def test_draws_follow_the_warped_distribution(rules):
    logits = (np.random.default_rng(1).standard_normal(3001) * 3).astype("f4")
    logits[::7] = -np.inf
    wanted = warped(logits, *rules)
    draws = [_native.sample(logits, *rules, seed) for seed in range(DRAWS)]
    counts = np.bincount(draws, minlength=len(logits))
    assert not counts[wanted == 0].any()
    assert (np.abs(counts - DRAWS * wanted) <= 4 * np.sqrt(DRAWS * wanted) + 3).all()


def test_log_sum_exp():
    logits = (np.random.default_rng(1).standard_normal(50257) * 4 - 100).astype("f4")
    wanted = torch.from_numpy(logits).double().logsumexp(0).item()
    assert _native.log_sum_exp(logits) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("logits", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf], []])
def test_logits_that_mean_nothing_are_refused(logits):
    with pytest.raises(ValueError):
        _native.sample(np.array(logits, np.float32), 1.0, 0, 1.0, 0.0, 0)
