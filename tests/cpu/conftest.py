from contextlib import ExitStack

import pytest

from qiln.options import Options
from qiln.pipeline import prepare
from qiln.targets import get_target
from tests.support.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def odd_llama(tmp_path_factory):
    """No size is a multiple of a block, and the context spans several attention ranges."""
    return tiny_checkpoint(
        tmp_path_factory.mktemp("checkpoint") / "odd-llama",
        hidden_size=78,
        intermediate_size=101,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=38,
        max_position_embeddings=512,
    )


@pytest.fixture
def open_runner():
    with ExitStack() as opened:

        def open_one(model, **options):
            runner = get_target("cpu").open(*prepare(model, Options.parse(**options)))
            opened.callback(runner.close)
            return runner

        yield open_one
