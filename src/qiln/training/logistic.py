"""Multinomial logistic regression with an L2 penalty, by L-BFGS, and its calibration."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.runner import Floats

Classes = NDArray[np.intp]

_MOST_STEPS = 200
_HISTORY = 10
_TOLERANCE = 1e-4  # a step that lowers the loss by less than this share of it is the last


class Features:
    """Vectors that are centred, scaled to a mean length of 1, and turned to their principal axes.

    So one range of penalties suits every embedder, and the curvature is nearly diagonal.
    """

    def __init__(self, vectors: Floats) -> None:
        self._mean = vectors.mean(axis=0)
        centred = vectors - self._mean
        variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64) / len(vectors))
        total = max(float(variances.sum()), 1e-20)
        self._axes = (axes / np.sqrt(total)).astype(np.float32)
        self.variances = np.append(np.maximum(variances, 0) / total, 1).astype(np.float32)
        self.rows = np.hstack([centred @ self._axes, np.ones((len(vectors), 1), np.float32)])

    def on_vectors(self, weights: Floats) -> tuple[Floats, Floats]:
        """The same classifier, as a weight and a bias for the vectors as they were."""
        weight = weights[:, :-1] @ self._axes.T
        return weight, weights[:, -1] - weight @ self._mean


def fit(rows: Floats, classes: Classes, variances: Floats, penalty: float, start: Floats) -> Floats:
    """Minimises the summed log loss plus penalty / 2 * |weights|^2, in which the bias is free."""
    count, each = len(rows), np.arange(len(rows))
    penalties = np.append(np.full(len(variances) - 1, penalty), 0).astype(np.float32)
    inverse_curvature = 1 / (variances * count / (4 * len(start)) + penalties)

    def loss_and_slope(weights: Floats) -> tuple[float, Floats]:
        scores = weights @ rows.T
        scores -= scores.max(axis=0)
        loss = -scores[classes, each].sum(dtype=np.float64)
        np.exp(np.maximum(scores, -40, out=scores), out=scores)  # denormal numbers are slow
        totals = scores.sum(axis=0)
        loss += np.log(totals).sum(dtype=np.float64) + (penalties * weights**2).sum() / 2
        scores /= totals
        scores[classes, each] -= 1
        return float(loss), scores @ rows + penalties * weights

    weights, (loss, slope) = start, loss_and_slope(start)
    history: deque[tuple[Floats, Floats]] = deque(maxlen=_HISTORY)
    for _ in range(_MOST_STEPS):
        step = -_newton_step(slope, history, inverse_curvature)
        for _ in range(30):
            new_loss, new_slope = loss_and_slope(weights + step)
            if new_loss <= loss + 1e-4 * np.vdot(slope, step):
                break
            step /= 2
        else:
            break
        if np.vdot(step, new_slope - slope) > 0:
            history.append((step, new_slope - slope))
        gain, weights, loss, slope = loss - new_loss, weights + step, new_loss, new_slope
        if gain <= _TOLERANCE * loss and len(history) > 2:
            break
    return weights


def _newton_step(slope: Floats, history: deque[tuple[Floats, Floats]], diagonal: Any) -> Floats:
    """The two-loop recursion."""
    step, shares = slope.copy(), []
    for moved, turned in reversed(history):
        shares.append(np.vdot(moved, step) / np.vdot(moved, turned))
        step -= shares[-1] * turned
    step *= diagonal
    if history:
        moved, turned = history[-1]
        step *= np.vdot(moved, turned) / np.vdot(turned, diagonal * turned)
    for (moved, turned), share in zip(history, reversed(shares), strict=True):
        step += (share - np.vdot(turned, step) / np.vdot(moved, turned)) * moved
    return step


def calibrate(logits: Floats, classes: Classes) -> tuple[float, float]:
    """The factor on held-out logits that gives the least log loss, and that loss.

    As in Platt's method the targets allow for one unseen mistake, so that a few rows that all
    came out right do not lead to certainty.
    """
    doubt = 1 / (len(classes) + 2)
    logits = logits - logits.max(axis=1, keepdims=True)
    rivals = np.where(np.arange(logits.shape[1]) == classes[:, None], -np.inf, logits).max(axis=1)
    target = float(((1 - doubt) * logits[np.arange(len(classes)), classes] + doubt * rivals).mean())
    low, high = 1e-3, 1e3
    for _ in range(16):  # the loss is convex, so its slope changes sign once
        factor = float(np.sqrt(low * high))
        odds = np.exp(np.maximum(factor * logits, -40))
        totals = odds.sum(axis=1)
        is_too_sure = ((odds * logits).sum(axis=1) / totals).mean() > target
        low, high = (low, factor) if is_too_sure else (factor, high)
    return factor, float(np.log(totals).mean()) - factor * target
