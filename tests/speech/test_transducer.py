"""Parakeet's token-and-duration transducer, against transformers."""

import numpy as np
import pytest

from qiln import LLM
from tests.support.qaic import stand_in_sdk
from tests.support.recognisers import PIECES, sound, tiny_parakeet

CLIPS = [sound(6.03), sound(2.5, seed=1)]
ANY = {"skip_silence": False}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    unbiased = {"attention_bias": False, "convolution_bias": False, "scale_input": False}
    return tiny_parakeet(tmp_path_factory.mktemp("tdt"), "tdt", **unbiased)


def decoded(checkpoint, samples, model=None):
    """The text, and the time of each token that is part of it."""
    model, stays = model or checkpoint.model, [0]

    def limit(joint, inputs, scores):
        """transformers leaves out max_symbols_per_step, and so can stay at one frame for ever."""
        tokens, skips = scores.view(-1).split([len(PIECES) + 1, 5])
        stays[0] = stays[0] + 1 if skips.argmax() == 0 and tokens.argmax() < len(PIECES) else 0
        if stays[0] == model.config.max_symbols_per_step:
            skips[1], stays[0] = 1e9, 0

    with model.joint.register_forward_hook(limit):
        made = model.generate(**checkpoint.inputs(samples))
    tokens, durations = made.sequences[0].numpy(), made.durations[0].numpy()
    if samples is CLIPS[0] and model is checkpoint.model:
        assert len(PIECES) in tokens[1:] and {0, 1} < {*durations[1:]}
    text = checkpoint.processor.decode(tokens.tolist(), skip_special_tokens=True)
    shown = (tokens > 0) & (tokens < PIECES.index("\u2581"))
    return " ".join(text.split()), ((durations.cumsum() - durations) * 0.08)[shown]


def assert_heard(heard, text, times):
    assert heard.text == text and len(set(text)) > 3
    firsts = np.cumsum([0, *(len(word.text) for word in heard.words[:-1])])
    assert [word.start for word in heard.words] == pytest.approx(times[firsts])


@pytest.mark.parametrize("target", ["cpu", "onnxruntime", "torch", "qaic"])
def test_text_and_times_match(checkpoint, target, tmp_path):
    with stand_in_sdk(tmp_path), LLM(checkpoint.folder, target=target, weights="exact") as llm:
        heard = llm.transcribe(CLIPS, timestamps="word", **ANY)
    for each, samples in zip(heard, CLIPS, strict=True):
        assert_heard(each, *decoded(checkpoint, samples))


def test_an_adapter_changes_both_halves(checkpoint, tmp_path):
    model = checkpoint.adapted(tmp_path)
    with LLM(checkpoint.folder, weights="exact", adapters={"a": tmp_path}) as llm:
        adapted, plain = llm.transcribe([CLIPS[0]] * 2, adapters=["a", None], timestamps="word")
    assert_heard(adapted, *decoded(checkpoint, CLIPS[0], model))
    assert adapted.text != plain.text == decoded(checkpoint, CLIPS[0])[0]


def test_the_default_format_measures_both_halves(checkpoint):
    with LLM(checkpoint.folder) as llm:
        assert llm.package.details["formats"] == {"weights": "q8", "encoder": "q8"}
        assert llm.package.details["accuracy"].keys() == {"decoding", "speech"}
        together = llm.transcribe(CLIPS, **ANY)
    with LLM(checkpoint.folder, threads=1) as llm:
        assert together == [llm.transcribe(samples, **ANY)[0] for samples in CLIPS]
