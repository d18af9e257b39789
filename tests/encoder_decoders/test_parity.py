"""Whisper, BART and T5 give transformers' answers, on every target."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from qiln import LLM, Sampling
from qiln.engine.requests.taps import Taps
from qiln.errors import AdapterError, CheckpointError, OptionError, RequestError, UnsupportedError
from qiln.measure.formats import score_formats
from qiln.pipeline import export
from qiln.prompt import Prompt
from tests.support.checkpoints import BOS, EOS, PAD
from tests.support.encoder_decoders import (
    ALIGNMENT_HEADS,
    features,
    reference,
    reference_logits,
    reference_output,
    source_of,
    tiny_adapter,
    tiny_encoder_decoder,
)
from tests.support.oracle import assert_logits_differ, assert_logits_match, mean_kl
from tests.targets.platforms import CPU, EVERY, ORT, random_ids

TOKENS = [BOS, *random_ids(20)]


def given_to(family, seed=0):
    return features(seed) if family == "whisper" else random_ids(27 - 9 * seed, seed)


def assert_matches(llm, folder, given, adapter=None, name=None):
    got = llm.logits(Prompt(TOKENS, source=source_of(given)), name)
    assert_logits_match(got, reference_logits(folder, given, TOKENS, adapter))
    return got


@pytest.mark.parametrize("platform", EVERY)
@pytest.mark.parametrize("family", ["whisper", "t5"])
def test_sources_of_several_requests_share_the_batch(platform, family, request, tmp_path):
    folder, inputs = request.getfixturevalue(family), [given_to(family, n % 3) for n in range(5)]
    prompts = [Prompt(TOKENS[: 3 + 2 * n], source=source_of(x)) for n, x in enumerate(inputs)]
    with platform.installed(tmp_path), platform.open(folder) as llm:
        results = llm.generate(prompts, Sampling(max_tokens=4, ignore_eos=True, logprobs=0))
    for given, prompt, result in zip(inputs, prompts, results, strict=True):
        rows = reference_logits(folder, given, [*prompt.tokens, *result.token_ids[:-1]])[-4:]
        best = torch.tensor(rows).log_softmax(-1).amax(-1)
        np.testing.assert_allclose(result.logprobs, best, atol=platform.tolerance * 5)


@pytest.mark.parametrize("platform", EVERY)
def test_alignment_heads_give_their_weights(platform, whisper, tmp_path):
    prompt, taps = Prompt(TOKENS[:10], source=source_of(features())), Taps(2, alignment=True)
    with platform.installed(tmp_path), platform.open(whisper) as llm:
        checked = llm._prompts.check(prompt, Sampling(max_tokens=4, ignore_eos=True), None)
        result = llm._requests.submit([replace(checked, taps=taps)], llm, [])[0].result()
    want = reference_output(whisper, features(), [*prompt.tokens, *result.token_ids[:-1]])
    weights = np.stack([want.cross_attentions[n][0, head] for n, head in ALIGNMENT_HEADS], 1)
    np.testing.assert_allclose(taps.weights, weights, atol=platform.tolerance)
    platform.assert_logits(taps.logits, want.logits[0, 2].numpy())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("whisper", {"tie_word_embeddings": False, "scale_embedding": True}),
        ("bart", {"scale_embedding": True}),
        ("bart", {"tie_word_embeddings": False, "activation_function": "relu"}),
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ],
)
def test_variants(family, settings, tmp_path):
    folder = tiny_encoder_decoder(tmp_path, family, **settings)
    with CPU.open(folder) as llm:
        one, other = (assert_matches(llm, folder, given_to(family, seed)) for seed in (0, 1))
    assert_logits_differ(one, other)


@pytest.mark.parametrize("family", ["whisper", "bart", "t5"])
def test_an_export_compiles_to_a_faithful_default(family, request, tmp_path):
    folder, given = request.getfixturevalue(family), given_to(family)
    with LLM(export(folder, tmp_path / "export"), threads=1) as llm:
        got = llm.logits(Prompt(TOKENS, source=source_of(given)))
        assert llm.package.details["formats"]["encoder"] != "exact"
        sample = "speech" if family == "whisper" else "text"
        assert llm.package.details["accuracy"][sample]["mean"] > 0
    assert 0 < mean_kl(reference_logits(folder, given, TOKENS), got) < 0.02


@pytest.mark.parametrize(
    ("family", "platform", "settings"),
    [
        ("whisper", CPU, {"target_modules": ["q_proj", "k_proj", "v_proj", "out_proj", "fc1"]}),
        ("whisper", CPU, {"target_modules": r".*encoder_attn\.v_proj"}),
        ("whisper", ORT, {"target_modules": ["q_proj", "v_proj"]}),
        ("t5", CPU, {"target_modules": ["q", "v", "wo"], "task_type": "SEQ_2_SEQ_LM"}),
    ],
)
def test_an_adapter_changes_both_halves(family, platform, settings, request, tmp_path):
    folder, given = request.getfixturevalue(family), given_to(family)
    adapter = tiny_adapter(folder, tmp_path, **settings)
    prompt = Prompt(TOKENS, source=source_of(given))  # held, so its memory is there to be misused
    with platform.open(folder, adapters={"own": adapter}) as llm:
        plain, adapted = llm.logits(prompt), llm.logits(prompt, "own")
    assert_logits_match(plain, reference_logits(folder, given, TOKENS))
    assert_logits_match(adapted, reference_logits(folder, given, TOKENS, adapter))
    assert_logits_differ(plain, adapted)


def test_an_adapter_of_the_convolutions_is_refused(whisper, tmp_path):
    adapter = tiny_adapter(whisper, tmp_path, target_modules=["conv2", "q_proj"])
    with pytest.raises(AdapterError, match="conv2"):
        CPU.open(whisper, adapters={"own": adapter})


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_a_text_is_the_encoders_input(family, request):
    folder = request.getfixturevalue(family)
    with CPU.open(folder) as llm:
        ids = llm.tokenize("the rain in the north")
        (result,) = llm.generate("the rain in the north", Sampling(max_tokens=8))
        assert llm.check("the rain in the north") == ids
        with pytest.raises(UnsupportedError, match="not a conversation"):
            llm.chat([{"role": "user", "content": "hello"}])
        with pytest.raises(RequestError, match="prompt_logprobs"):
            llm.generate("hello", Sampling(prompt_logprobs=0))
    settings = {"max_new_tokens": 8, "forced_eos_token_id": None, "use_cache": False}
    want = reference(folder).generate(torch.tensor([ids]), **settings)[0, 1:].tolist()
    assert result.token_ids == [token for token in want if token != EOS]
    assert result.prompt_tokens == len(ids)


@pytest.mark.parametrize("platform", EVERY)
def test_bart_classifies(platform, tmp_path):
    folder = tiny_encoder_decoder(tmp_path / "m", "bart", "ForSequenceClassification", num_labels=3)
    texts = [[BOS, *random_ids(n), EOS, EOS, *random_ids(4), EOS] for n in (20, 3)]
    with platform.installed(tmp_path), platform.open(folder, prefill_chunk=None) as llm:
        found = llm.classify(texts)
    for ids, each in zip(texts, found, strict=True):
        want = reference(folder)(torch.tensor([ids])).logits[0].detach().numpy()
        platform.assert_logits(each.logits, want)


def test_a_model_in_memory(whisper, t5):
    for folder, given in ((whisper, features()), (t5, given_to("t5"))):
        with CPU.open(reference(folder)) as llm:
            assert_matches(llm, folder, given)
            heads = ALIGNMENT_HEADS if folder is whisper else []
            assert list(llm.info.source.alignment_heads) == heads


def test_a_distilled_whisper_in_float16_passes_over_its_teachers_heads(whisper, tmp_path):
    model = reference.__wrapped__(whisper).half()
    model.generation_config.alignment_heads = [[1, 1], [7, 0]]
    model.save_pretrained(tmp_path)
    with CPU.open(tmp_path) as llm:
        got = llm.logits(Prompt(TOKENS, source=source_of(features())))
        assert llm.info.source.alignment_heads == ((1, 0), (1, 1), (1, 2), (1, 3))
    given = torch.tensor(features())[None], None, torch.tensor([TOKENS])
    assert_logits_match(got, model.float()(*given, use_cache=False).logits[0].detach())


def test_a_tensor_with_no_place_is_named(bart, tmp_path):
    folder = shutil.copytree(bart, tmp_path / "bart")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.encoder.layer_norm.weight"] = np.ones(64, np.float32)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"encoder\.layer_norm"):
        CPU.open(folder)


def test_formats_are_not_checked_on_a_text(t5):
    with pytest.raises(OptionError, match="encoder-decoder"):
        score_formats({"model": t5, "ctx_len": 32}, ["q6"], "some text", 8)


def test_beam_search_is_said_to_be_unused(t5, tmp_path, caplog):
    folder = shutil.copytree(t5, tmp_path / "t5")
    ids = {"decoder_start_token_id": PAD, "eos_token_id": EOS}
    transformers.GenerationConfig(num_beams=4, **ids).save_pretrained(folder)
    with caplog.at_level("INFO", "qiln"):
        CPU.open(folder).close()
    assert "Beam search is not used" in caplog.text
    transformers.GenerationConfig(encoder_no_repeat_ngram_size=2, **ids).save_pretrained(folder)
    with pytest.raises(UnsupportedError, match="encoder_no_repeat_ngram_size"):
        CPU.open(folder)
