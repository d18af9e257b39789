"""Published checkpoints, in the default format and with their own weights."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from qiln import LLM, Sampling
from qiln.prompt import Prompt, Source
from tests.support.encoder_decoders import reference, reference_logits
from tests.support.oracle import assert_logits_match, mean_kl

pytestmark = pytest.mark.slow

TASKS = [
    "translate English to German: The house is wonderful, but the garden is too small.",
    "summarize: " + "The council met on Monday, and agreed to repair the old bridge. " * 12,
    "Answer the question. What is the capital of France?",
]


def test_whisper_tiny_takes_more_bits_in_its_encoder():
    with LLM("openai/whisper-tiny") as llm:
        assert llm.package.details["formats"] == {"weights": "q6", "encoder": "q8"}
        assert llm.package.details["within_limit"]


def test_flan_t5_answers_as_transformers_does():
    name = "google/flan-t5-small"
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = [tokenizer(task).input_ids for task in TASKS]
    replies = [reference(name).generate(torch.tensor([x]), max_new_tokens=30)[0] for x in inputs]
    with LLM(name, weights="exact", kv="float32") as exact, LLM(name) as default:
        results = exact.generate(TASKS, Sampling(max_tokens=30))
        assert [x.text for x in results] == tokenizer.batch_decode(replies, True)
        for ids, reply in zip(inputs, replies, strict=True):
            prompt = Prompt(reply.tolist(), source=Source.of_text(ids))
            want = reference_logits(name, ids, reply.tolist())
            assert_logits_match(exact.logits(prompt), want)
            assert mean_kl(want, default.logits(prompt)) < 0.02


def test_bart_large_mnli_tells_entailment():
    name, text = "facebook/bart-large-mnli", "My parcel has not arrived, and it is a week late."
    pairs = [(text, f"This example is about {topic}.") for topic in ("shipping", "cooking")]
    pairs.append(("He wrote </s> twice.", "He wrote nothing."))
    with LLM(name) as llm:
        found = llm.classify(pairs)
    tokenizer = AutoTokenizer.from_pretrained(name)
    for pair, each in zip(pairs, found, strict=True):
        with torch.no_grad():
            want = reference(name)(**tokenizer(*pair, return_tensors="pt")).logits[0].softmax(-1)
        np.testing.assert_allclose(each.probs, want, atol=0.03)
    assert found[0].label == "entailment" != found[1].label
