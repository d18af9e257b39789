"""Shared by the tests of the QEfficient interface."""

from contextlib import contextmanager

import numpy as np
import pytest

from qiln import QilnError
from tests.support.checkpoints import EOS, PAD
from tests.support.oracle import reference_greedy

# With BOS they have 9, 3, 20, 6 and 12 tokens or so: below, near and beyond a chunk of 8.
PROMPTS = ["My name is", "Hi", "The sun rises over a hill", "Oh, no", "What is this, Bob?"]
CHUNK, CONTEXT = 8, 32


@contextmanager
def refused(builtin, match):
    """The error must be of the built-in type that scripts catch, and a QilnError too."""
    with pytest.raises(builtin, match=match) as caught:
        yield
    assert isinstance(caught.value, QilnError)


def expected_ids(folder, tokenizer, prompt, limit, adapter=None, stops=(EOS,)):
    """What transformers generates within the context, up to and including a stop token."""
    ids = tokenizer.encode(prompt)
    tokens = reference_greedy(folder, ids, min(limit or CONTEXT, CONTEXT - len(ids)), adapter)
    end = next((n + 1 for n, token in enumerate(tokens) if token in stops), len(tokens))
    return tokens[:end]


def assert_generated(info, wanted):
    """One row per prompt, in order, filled up with the pad id."""
    rows = np.vstack(info.generated_ids).tolist()
    assert rows == [ids + [PAD] * (CONTEXT - len(ids)) for ids in wanted]
