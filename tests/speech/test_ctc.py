"""wav2vec2 and Parakeet's CTC model, against transformers."""

import shutil
from itertools import product

import numpy as np
import pytest
from transformers import AutoModelForCTC, AutoProcessor

import qiln
from benchmarks.spoken import say, talk, word_error_rate
from QEfficient import QEFFAutoModelForCTC
from qiln import LLM
from qiln.errors import RequestError, UnsupportedError
from qiln.llm.transcribe.frames import ctc_tokens
from qiln.llm.transcribe.recogniser import speech_settings
from qiln.media.audio import parakeet, wav2vec2
from qiln.runner import Chunk
from tests.support.audio import RATE
from tests.support.encoders import edit_json
from tests.support.oracle import assert_logits_differ, assert_logits_match, mean_kl
from tests.support.qaic import stand_in_sdk
from tests.support.recognisers import Checkpoint, sound, tiny_parakeet, tiny_wav2vec2

LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
MAKERS = {
    "wav2vec2": tiny_wav2vec2,
    "wav2vec2-large": lambda folder: tiny_wav2vec2(folder, **LARGE, num_conv_pos_embeddings=7),
    "parakeet": tiny_parakeet,
}
# Ends at each kind of place in a row; and more rows than the convolutions take at once.
CLIPS = [sound(count / RATE + 1e-6, count) for count in (400, 1359, 1360, 9777, 23456, 340000)]
REAL = "facebook/wav2vec2-base-960h"
ANY = {"skip_silence": False}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {name: make(tmp_path_factory.mktemp(name)) for name, make in MAKERS.items()}


@pytest.fixture(params=MAKERS)
def checkpoint(request, checkpoints):
    return checkpoints[request.param]


def inputs_of(llm, samples):
    family = {"wav2vec2": wav2vec2, "parakeet": parakeet}[llm.info.speech.family]
    return family.encoder_inputs(samples, speech_settings(llm.info, family.Settings))


def scores(llm, clips, adapter=0):
    """In one step."""
    given = [inputs_of(llm, samples) for samples in clips]
    counts = [len(each["rows"]) - llm.info.main.skip for each in given]
    chunks = [
        Chunk([0] * len(each["rows"]), 0, [], adapter, count, inputs=each)
        for each, count in zip(given, counts, strict=True)
    ]
    return np.split(llm.runner.step(chunks).outputs["hidden"], np.cumsum(counts)[:-1])


def text_of(checkpoint, samples, model=None):
    best = checkpoint.scores(samples, model).argmax(1).tolist()
    text = checkpoint.processor.tokenizer.decode(best)
    for special in ("<unk>", "<s>", "</s>"):
        text = text.replace(special, "")
    return " ".join(text.split())


def test_features_scores_and_text_match(checkpoint):
    with LLM(checkpoint.folder, weights="exact") as llm:
        for samples, got in zip(CLIPS, scores(llm, CLIPS), strict=True):
            assert_logits_match(got, checkpoint.scores(samples))
        want = next(iter(checkpoint.inputs(CLIPS[4]).values())).numpy().ravel()
        got = inputs_of(llm, CLIPS[4])["rows"].ravel()
        assert np.abs(got[: len(want)] - want[: len(got)]).max() < 1e-3
        heard = llm.transcribe([*CLIPS, CLIPS[0][:300]], **ANY)
    assert [each.text for each in heard] == [*(text_of(checkpoint, x) for x in CLIPS), ""]
    assert len(heard[-2].text.split()) > 5


def test_the_default_format_is_measured_and_the_same_in_any_company(checkpoint):
    with LLM(checkpoint.folder, threads=2) as llm, LLM(checkpoint.folder, threads=1) as alone:
        assert llm.package.details["formats"] == {"weights": "q8"}
        assert 0 < llm.package.details["accuracy"]["speech"]["mean"] < 0.02
        together = scores(llm, CLIPS[:5])
        for samples, got in zip(CLIPS, together, strict=False):
            assert np.array_equal(got, scores(alone, [samples])[0])
        assert mean_kl(checkpoint.scores(CLIPS[4]), together[4]) < 0.02
        assert llm.transcribe(np.zeros(5 * RATE, np.float32))[0].text == ""


@pytest.mark.parametrize(
    ("name", "target"), [*product(MAKERS, ("onnxruntime", "torch")), ("wav2vec2", "qaic")]
)
def test_the_other_targets(checkpoints, name, target, tmp_path):
    checkpoint = checkpoints[name]
    options = {"target": target, "weights": "exact", "ctx_len": 80, "max_batch": 3}
    with stand_in_sdk(tmp_path), LLM(checkpoint.folder, **options) as llm:
        for samples, got in zip(CLIPS[1::2], scores(llm, CLIPS[1:5:2]), strict=False):
            assert_logits_match(got, checkpoint.scores(samples))
        assert llm.transcribe(CLIPS[4], **ANY)[0].text == text_of(checkpoint, CLIPS[4])


def test_an_export_and_a_model_in_memory_serve_too(checkpoint):
    for model in (qiln.export(checkpoint.folder), checkpoint.model):
        with LLM(model, weights="exact", tokenizer=checkpoint.processor.tokenizer) as llm:
            assert llm.transcribe(CLIPS[4], **ANY)[0].text == text_of(checkpoint, CLIPS[4])


@pytest.mark.parametrize(
    ("name", "target", "lora"),
    [
        ("wav2vec2", "cpu", {"modules_to_save": ["lm_head"]}),
        ("parakeet", "cpu", {}),
        ("parakeet", "cpu", {"target_modules": ["relative_k_proj"]}),
        ("parakeet", "onnxruntime", {}),
        ("parakeet", "torch", {}),
    ],
)
def test_each_recording_has_its_own_adapter(checkpoints, name, target, lora, tmp_path):
    checkpoint, samples = checkpoints[name], CLIPS[4]
    model = checkpoint.adapted(tmp_path, **lora)
    assert_logits_differ(checkpoint.scores(samples, model), checkpoint.scores(samples))
    with LLM(checkpoint.folder, target=target, weights="exact", adapters={"a": tmp_path}) as llm:
        assert_logits_match(scores(llm, [samples], 1)[0], checkpoint.scores(samples, model))
        heard = llm.transcribe([samples] * 2, adapters=["a", None], **ANY)
    assert [each.text for each in heard] == [text_of(checkpoint, samples, x) for x in (model, None)]


def test_word_times_are_those_of_transformers(checkpoints):
    checkpoint = checkpoints["wav2vec2-large"]
    best = checkpoint.scores(CLIPS[5]).argmax(1)
    best[np.isin(best, (1, 2, 3))] = 0  # the other special tokens are no part of a transcript
    decoded = checkpoint.processor.tokenizer.decode(best.tolist(), output_word_offsets=True)
    with LLM(checkpoint.folder, weights="exact") as llm:
        (heard,) = llm.transcribe(CLIPS[5], timestamps="word", **ANY)
    got = [(word.text, round(word.start * 50), round(word.end * 50)) for word in heard.words]
    assert len(got) > 5 and got == [tuple(each.values()) for each in decoded.word_offsets]
    assert all(0 < word.probability <= 1 for word in heard.words)


def test_a_blank_keeps_a_doubled_letter_apart():
    tokens = ctc_tokens(np.eye(3, dtype=np.float32)[[1, 1, 0, 1, 2, 2, 0]], blank=0)
    assert [(x.token, x.start, x.end) for x in tokens] == [(1, 0, 2), (1, 3, 4), (2, 4, 6)]


def test_a_long_recording_is_heard_to_its_end(checkpoint):
    with LLM(checkpoint.folder, ctx_len=100) as llm:
        (heard,) = llm.transcribe(CLIPS[5], timestamps="word", **ANY)
    starts = [word.start for word in heard.words]
    assert starts == sorted(starts) and heard.words[-1].end > heard.duration - 3


def test_what_it_cannot_do_is_refused(checkpoints, tmp_path):
    folder = checkpoints["wav2vec2"].folder
    with LLM(folder) as llm:
        with pytest.raises(RequestError, match="cannot honour task"):
            llm.transcribe(CLIPS[4], task="translate")
        for wrong in (llm.embed, llm.generate):
            with pytest.raises(UnsupportedError, match="transcribe"):
                wrong("A")
        assert llm.transcribe(CLIPS[4], language="en", temperature=0, **ANY)[0].text
    edit_json(shutil.copytree(folder, tmp_path / "x") / "config.json", architectures=["XVector"])
    with pytest.raises(UnsupportedError, match="trained to transcribe"):
        LLM(tmp_path / "x")


def test_qefficient_pads_and_decodes_as_upstream_does(checkpoints, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("QEFF_HOME", str(tmp_path))
    checkpoint, waves = checkpoints["wav2vec2"], [CLIPS[3], CLIPS[4].astype(np.float64)]
    model, processor = QEFFAutoModelForCTC.from_pretrained(checkpoint.folder), checkpoint.processor
    with pytest.raises(TypeError, match="compile"):
        model.generate(processor, waves)
    model.compile(seq_len=[10000, 24000], batch_size=2)

    def padded(wave, length):
        wave = np.pad(wave[:length], (0, max(length - len(wave), 0)))
        return processor.decode(checkpoint.scores(wave).argmax(1))

    want = [padded(wave, 24000) for wave in waves]
    assert model.generate(processor, inputs=waves) == want
    assert model.generate(processor, waves, runtime_ai100=False) == want
    assert model.generate(processor, waves[0]) == [padded(waves[0], 10000)] != want[:1]
    assert model.generate(processor, [CLIPS[5]]) == [padded(CLIPS[5], 24000)]
    assert "only the first 24000" in caplog.text
    with pytest.raises(TypeError, match="no wav2vec2"):
        QEFFAutoModelForCTC(checkpoints["parakeet"].model)


@pytest.mark.slow
def test_the_real_wav2vec2_matches():
    real = Checkpoint(
        REAL, AutoModelForCTC.from_pretrained(REAL), AutoProcessor.from_pretrained(REAL)
    )
    samples = say("The first potters dug it from the bank.")
    with LLM(REAL, weights="exact") as llm:
        assert_logits_match(scores(llm, [samples])[0], real.scores(samples))
        heard, silence = llm.transcribe([samples, np.zeros(RATE, np.float32)])
    assert heard.text == text_of(real, samples) and "FIRST" in heard.text and silence.text == ""


@pytest.mark.slow
def test_the_real_default_format_is_as_accurate_as_float32():
    (samples, said), rates = talk(610), {}
    for weights in (None, "exact"):
        with LLM(REAL, weights=weights) as llm:
            rates[llm.options.weights] = word_error_rate(said, llm.transcribe(samples)[0].text)
    assert rates["q8"] < rates["exact"] + 0.005
