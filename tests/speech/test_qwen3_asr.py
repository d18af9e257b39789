"""Qwen3-ASR, against transformers."""

import numpy as np
import pytest
import torch

from qiln import LLM
from qiln.errors import RequestError
from tests.support.qaic import stand_in_sdk
from tests.support.recognisers import sound, tiny_qwen3_asr

# Shorter than it may be, a part of a second, whole seconds, and several blocks.
CLIPS = [sound(seconds, seed) for seed, seconds in enumerate((0.3, 0.617, 2, 4.37))]
EXACT = {"weights": "exact", "kv": "float32"}
ANY = {"skip_silence": False}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_qwen3_asr(tmp_path_factory.mktemp("asr"))


def assert_heard(heard, checkpoint, samples, hint="", start="", model=None):
    """Each token is the likeliest after those before it, and as likely as transformers says."""
    text = f"<|im_start|>system\n{hint}<|im_end|>\n<|im_start|>user\n<|audio_start|><|audio_pad|>"
    text += f"<|audio_end|><|im_end|>\n<|im_start|>assistant\n{start}"
    inputs, (segment,) = checkpoint.processor([text], [samples]), heard.segments
    del inputs["attention_mask"]
    tokens = torch.tensor([segment.tokens])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], tokens[:, :-1]], 1)
    with torch.no_grad():
        logits = (model or checkpoint.model)(**inputs).logits[0, -tokens.shape[1] :]
    best = logits.log_softmax(1).max(1)
    assert best.indices.tolist() == list(segment.tokens)
    assert np.abs(best.values.numpy() - segment.logprobs).max() < 1e-3


def test_it_matches(checkpoint):
    with LLM(checkpoint.folder, **EXACT) as llm:
        heard = llm.transcribe(CLIPS, **ANY)
        (steered,) = llm.transcribe(CLIPS[3], language="de", prompt="Qiln", **ANY)
        with pytest.raises(RequestError, match="cannot time words"):
            llm.transcribe(CLIPS[0], timestamps="word")
    for each, samples in zip(heard, CLIPS, strict=True):
        assert_heard(each, checkpoint, samples)
    assert len({each.segments[0].logprobs[0] for each in heard}) == len(CLIPS)
    assert_heard(steered, checkpoint, CLIPS[3], "Qiln", "language German<asr_text>")
    assert steered.language == "de"


@pytest.mark.parametrize(
    "target", ["onnxruntime", "torch", pytest.param("qaic", marks=pytest.mark.slow)]
)
def test_the_other_targets(checkpoint, target, tmp_path):
    options = {"target": target, "weights": "exact", "ctx_len": 256}
    with stand_in_sdk(tmp_path), LLM(checkpoint.folder, **options) as llm:
        assert_heard(llm.transcribe(CLIPS[1], **ANY)[0], checkpoint, CLIPS[1])


def test_an_adapter_changes_both_halves(checkpoint, tmp_path):
    model = checkpoint.adapted(tmp_path)
    with LLM(checkpoint.folder, **EXACT, adapters={"a": tmp_path}) as llm:
        adapted, plain = llm.transcribe([CLIPS[2]] * 2, adapters=["a", None], **ANY)
    assert_heard(adapted, checkpoint, CLIPS[2], model=model)
    assert_heard(plain, checkpoint, CLIPS[2])


def test_the_default_format_is_measured_on_speech(checkpoint):
    with LLM(checkpoint.folder) as llm:
        assert llm.package.details["accuracy"].keys() == {"text", "speech"}
        together = llm.transcribe(CLIPS, **ANY)
    with LLM(checkpoint.folder, threads=1) as llm:
        assert together == [llm.transcribe(samples, **ANY)[0] for samples in CLIPS]
