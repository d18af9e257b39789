import pickle

import numpy as np
import pytest

from qiln.errors import OptionError
from qiln.options import Options


def test_callers_values_become_hashable_ones():
    options = Options.parse(
        devices=[1, 0], providers="A", compiler_options={"x": 1}, ctx_len=np.int64(8), kv=None
    )
    assert options.chosen() == {
        "ctx_len": 8,
        "devices": (1, 0),
        "providers": ("A",),
        "compiler_options": (("x", 1),),
    }
    assert type(options.ctx_len) is int
    assert hash(options) == hash(pickle.loads(pickle.dumps(options)))


def test_the_default_target_is_not_a_choice():
    assert Options().target == "cpu"
    assert Options.parse(target=None).chosen() == {}
    assert Options.parse(target="cpu").chosen() == {"target": "cpu"}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"ctx_length": 8}, "did you mean ctx_len"),
        ({"zzz": None}, "unknown option 'zzz'; choose from target"),
        ({"weights": "fp6"}, "choose from exact, q8, q6, q5, q4, q3, int8, mxfp6, int4"),
        ({"target": "gpu"}, "unknown target 'gpu'"),
        ({"ctx_len": 0}, "ctx_len must be a whole number from 1"),
        ({"ctx_len": "64"}, "ctx_len must be a whole number"),
        ({"threads": True}, "threads must be a whole number"),
        ({"max_batch": 1.5}, "max_batch must be a whole number"),
        ({"devices": [0, 0]}, "none twice"),
        ({"devices": []}, "at least one"),
        ({"devices": "0,1"}, "a device must be a whole number"),
        ({"emit_only": "no"}, "True or False"),
        ({"compiler_options": {"x": [1]}}, "does not fit"),
    ],
)
def test_bad_options_are_named(given, words):
    with pytest.raises(OptionError, match=words):
        Options.parse(**given)
