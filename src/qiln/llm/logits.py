"""Room for a whole prompt's logits."""

import numpy as np

from qiln.errors import CapacityError
from qiln.runner import Floats
from qiln.wording import size_text

_MEMORY_SHARE = 0.75  # the weights, the KV and the system need the rest


def allocate_logits(tokens: int, vocab_size: int) -> Floats:
    """The system promises memory that it lacks, and would kill the process as the rows fill."""
    from qiln.targets.cpu.machine import total_memory

    size = tokens * vocab_size * 4
    try:
        if size <= total_memory() * _MEMORY_SHARE:
            return np.empty((tokens, vocab_size), np.float32)
    except MemoryError:
        pass
    raise CapacityError(
        f"the logits of {tokens} tokens take {size_text(size)}, too much for the memory here; "
        "shorten the prompt, or score it with Sampling(max_tokens=0, prompt_logprobs=N)"
    )
