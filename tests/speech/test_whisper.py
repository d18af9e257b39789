"""The real whisper-tiny, against transformers."""

import shutil

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from benchmarks.spoken import say, talk, word_error_rate
from qiln import LLM
from tests.support.audio import RATE, bursts

pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
MODEL = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def exact():
    with LLM(MODEL, weights="exact", kv="float32") as llm:
        yield llm


@pytest.fixture(scope="module")
def default():
    with LLM(MODEL) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle():
    return WhisperProcessor.from_pretrained(MODEL), WhisperForConditionalGeneration.from_pretrained(
        MODEL, attn_implementation="eager"
    )


@pytest.fixture(scope="module")
def english():
    parts = say("The weather is very nice today."), np.zeros(RATE), say("We can go for a walk.")
    return np.concatenate(parts).astype(np.float32)


def generate(oracle, samples, **settings):
    processor, model = oracle
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    with torch.no_grad():
        return model.generate(**inputs, **settings)


def test_text_and_times_match_transformers(exact, oracle, english):
    (heard,) = exact.transcribe(english, timestamps="word", temperature=0)
    found = generate(
        oracle, english, return_timestamps=True, return_token_timestamps=True, return_segments=True
    )
    assert heard.language == "en" and "walk" in heard.text
    for ours, theirs in zip(heard.segments, found["segments"][0], strict=True):
        tokens, times = theirs["tokens"].tolist(), theirs["token_timestamps"].tolist()
        assert ours.tokens == tuple(tokens[1 : len(ours.tokens) + 1])
        assert min(tokens[len(ours.tokens) + 1 :]) >= 50257
        expected = float(theirs["start"]), min(float(theirs["end"]), heard.duration)
        assert (ours.start, ours.end) == pytest.approx(expected, abs=1e-3)
        pieces = oracle[0].tokenizer.convert_ids_to_tokens(list(ours.tokens))
        firsts = [place for place, piece in enumerate(pieces) if piece.startswith("\u0120")]
        bounds = [times[place] for place in (*firsts, len(pieces))]
        assert [word.start for word in ours.words] == pytest.approx(bounds[:-1], abs=0.04)
        assert [word.end for word in ours.words] == pytest.approx(bounds[1:], abs=0.04)
        assert " ".join(word.text for word in ours.words) == ours.text


def test_language_translation_and_prompt_match_transformers(exact, oracle):
    german = say("Guten Morgen. Ich habe heute leider keine Zeit, weil ich arbeiten muss.", "de")
    prompt = oracle[0].get_prompt_ids("Good day, Anna!", return_tensors="pt")
    found = generate(oracle, german, task="translate", prompt_ids=prompt)
    settings = {"timestamps": None, "temperature": 0, "prompt": "Good day, Anna!"}
    (heard,) = exact.transcribe(german, task="translate", **settings)
    assert heard.text == oracle[0].decode(found[0], skip_special_tokens=True).strip()
    assert heard.language == "de" and "I " in heard.text


def test_an_adapter_serves_its_own_recordings_as_peft_does(exact, oracle, english, tmp_path):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = get_peft_model(oracle[1], config)
    try:
        for name, factor in tuned.named_parameters():
            factor.data *= 0.15 if "lora_B" in name else 1
        tuned.save_pretrained(tmp_path)
        settings = {"language": "en", "output_scores": True, "return_dict_in_generate": True}
        found = generate(oracle, english, max_new_tokens=12, **settings)
    finally:
        tuned.unload()
    exact.load_adapter("tuned", tmp_path)
    settings = {"language": "en", "timestamps": None, "temperature": 0}
    base, heard = exact.transcribe([english] * 2, [None, "tuned"], **settings)
    assert list(heard.segments[0].tokens[:12]) == found.sequences[0, 4:].tolist()[:12]
    expected = found.scores[0][0].softmax(-1)
    assert heard.segments[0].logprobs[0] == pytest.approx(np.log(expected.max().item()), abs=0.02)
    assert abs(heard.segments[0].logprobs[0] - base.segments[0].logprobs[0]) > 0.04


def test_a_long_recording_is_the_same_alone_and_in_a_batch(default, english):
    samples, said = talk(45, seed=1)
    (alone,) = default.transcribe(samples)
    assert default.transcribe([english, samples])[1] == alone
    assert word_error_rate(said, alone.text) < 0.5 and alone.segments[-1].start > 30


def test_sounds_without_speech_give_no_text(default):
    noise = np.random.default_rng(0).normal(0, 0.03, 8 * RATE)
    swelling = noise * np.sin(np.linspace(0, 9, len(noise))) ** 2
    heard = default.transcribe([np.zeros(RATE), noise, swelling, noise[:RATE], bursts(4)])
    assert [each.text for each in heard] == [""] * 5


@pytest.mark.slow
def test_the_default_format_is_as_accurate_as_float32():
    samples, said = talk(610)
    rates = []
    for options in ({}, {"weights": "exact", "kv": "float32"}):
        with LLM("openai/whisper-base", **options) as llm:
            rates.append(word_error_rate(said, llm.transcribe(samples)[0].text))
    assert rates[0] < rates[1] + 0.005
