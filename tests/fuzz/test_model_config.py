"""A mangled config.json gives a sound graph or a refusal."""

import pytest

from qiln.graph.assemble import assemble
from qiln.graph.fields import from_leaves, leaves
from qiln.graph.verify import verify
from qiln.models import FAMILIES, translate
from tests.models.editing import read_config
from tests.support.checkpoints import tiny_checkpoint
from tests.support.files import read_weights
from tests.support.fuzz import fuzz, mutate_json

ROPE_SETTINGS = {
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
}

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {name: tiny_checkpoint(tmp_path_factory.mktemp(name), name) for name in FAMILIES}
    return {name: (read_config(folder), read_weights(folder)) for name, folder in folders.items()}


def assert_sound(config, tensors):
    graph = assemble(translate(config), tensors, name="fuzzed", form="plain").graph()
    verify(graph)
    for op in graph.ops:  # which fails for a setting that is not finite
        assert from_leaves(type(op), dict(leaves(op))) == op


def test_any_setting_of_any_family(checkpoints):
    def attempt(rng):
        config, tensors = checkpoints[rng.choice(list(checkpoints))]
        unwritten = dict.fromkeys(sorted(translate(config).settings - config.keys()), 2)
        extra = dict(rng.sample(list(unwritten.items()), rng.choice((0, 0, 1))))
        assert_sound(mutate_json(rng, config | extra), tensors)

    assert min(fuzz(attempt, rounds=400)) > 40


def test_rope_settings(checkpoints):
    config, tensors = checkpoints["llama"]

    def attempt(rng):
        kind = rng.choice(("linear", "dynamic", "llama3", "yarn", "longrope"))
        rope = mutate_json(rng, {"rope_type": kind, **ROPE_SETTINGS})
        assert_sound({**config, "rope_parameters": rope}, tensors)

    assert min(fuzz(attempt)) > 20
