import functools
import logging
from dataclasses import replace

import pytest

import QEfficient
from QEfficient._target import CompileSettings
from QEfficient.utils import load_hf_tokenizer
from tests.support.qefficient import CHUNK, CONTEXT, expected_ids


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QILN_TARGET", "cpu")
        patch.delenv("QEFF_HOME", raising=False)
        yield


@pytest.fixture(autouse=True)
def usual_log_levels():
    loggers = [logging.getLogger(name) for name in ("qiln", "QEfficient")]
    levels = [logger.level for logger in loggers]
    yield
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


@pytest.fixture(scope="module")
def float32_kv():
    """For comparisons that rounding would upset. The classes have no keyword for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "QEfficient.transformers.models._causal.CompileSettings",
            lambda *args, **kwargs: replace(CompileSettings(*args, **kwargs), kv="float32"),
        )
        yield


@pytest.fixture
def tokenizer(tiny_llama):
    return load_hf_tokenizer(tiny_llama)


@pytest.fixture(scope="session")
def expected(tiny_llama):
    """`expected(prompts, limit)`: the tiny Llama's ids for each prompt, from transformers."""
    tokenizer = load_hf_tokenizer(tiny_llama)
    one = functools.cache(lambda prompt: expected_ids(tiny_llama, tokenizer, prompt, None))
    return lambda prompts, limit=None: [one(prompt)[:limit] for prompt in prompts]


@pytest.fixture(scope="session")
def qpc(tiny_llama, tmp_path_factory):
    """`qpc(**settings)`: a package of the tiny Llama with exact weights. Do not change it."""

    @functools.cache
    def build(kv=True, **settings):
        slots = settings.get("full_batch_size")
        _, onnx = QEfficient.export(str(tiny_llama), kv=kv, full_batch_size=slots)
        settings = {"prompt_len": CHUNK, "ctx_len": CONTEXT, "mxfp6": False, **settings}
        return QEfficient.compile(onnx, tmp_path_factory.mktemp("qpc"), 1, **settings)

    return build
