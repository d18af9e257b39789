import numpy as np
from numpy.typing import NDArray

def sample(
    logits: NDArray[np.float32], temperature: float, top_k: int, top_p: float, min_p: float, seed: int
) -> int:
    """Draws a token from one contiguous row, as a pure function of its arguments.

    temperature > 0; then top_k (0: off), top_p (1: off) and min_p (0: off), in transformers' order.
    `seed` is any 64-bit unsigned number, fresh for each draw. -inf bans a token. Raises ValueError
    if a logit is NaN or +inf, or all are -inf.
    """

def log_sum_exp(logits: NDArray[np.float32]) -> float: ...
