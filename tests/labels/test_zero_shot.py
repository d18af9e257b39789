"""Labels that the caller names, against transformers and sentence-transformers."""

import numpy as np
import pandas as pd
import pytest

from qiln import LLM, QilnError
from tests.labels.conftest import TEMPLATE, json_lines, write_csv
from tests.support.encoders import TEXTS, assert_close, scores, tiny_pooled

LABELS = ["cat", "cat food", "old town"]
LONG = "the cat ran to a dog. " * 20
BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
EXACT = {"weights": "exact", "threads": 1}


def pipeline_probs(model, texts, labels, longest=None, **settings):
    from transformers import pipeline

    classify = pipeline("zero-shot-classification", str(model), device="cpu")
    classify.tokenizer.model_max_length = longest or classify.tokenizer.model_max_length
    results = [classify(text, labels, **settings) for text in texts]
    return np.array([[r["scores"][r["labels"].index(each)] for each in labels] for r in results])


def probs(results):
    return np.stack([each.probs for each in results])


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (LABELS, {}),
        (LABELS, {"multi_label": True, "hypothesis_template": "On {}!"}),
        (LABELS[:1], {}),
    ],
)
def test_entailment_is_the_pipelines(entailer, labels, settings):
    with LLM(entailer, **EXACT) as llm:
        got = llm.classify([*TEXTS, LONG], labels=labels, truncate=True, **settings)
    assert_close(probs(got), pipeline_probs(entailer, [*TEXTS, LONG], labels, 66, **settings))
    assert [each.label for each in got] == [labels[n] for n in probs(got).argmax(axis=1)]


@pytest.mark.parametrize("family", ["roberta", "bart", "deberta-v2"])
def test_entailment_as_the_first_of_two_labels(tmp_path, family):
    names = {"id2label": {0: "entailment", 1: "no"}, "label2id": {"entailment": 0, "no": 1}}
    own = BART if family == "bart" else {}
    model = tiny_pooled(tmp_path, family, "ForSequenceClassification", **names, **own)
    with LLM(model, kv="float32", **EXACT) as llm:
        got = llm.classify(TEXTS, labels=LABELS, multi_label=True)
    assert_close(probs(got), pipeline_probs(model, TEXTS, LABELS, multi_label=True))


def test_an_embedder_goes_by_similarity(encoder):
    from sentence_transformers import SentenceTransformer

    oracle = SentenceTransformer(str(encoder), device="cpu")
    with LLM(encoder, **EXACT) as llm:
        for labels in (LABELS, LABELS[::-1]):
            got = llm.classify(TEXTS, labels=labels, hypothesis_template="On {}")
            about = oracle.encode([f"On {label}" for label in labels])
            assert_close(scores(got), 20 * oracle.similarity(oracle.encode(TEXTS), about).numpy())


def test_a_chat_model_scores_each_whole_reply(tiny_llama):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    tokenizer, before = AutoTokenizer.from_pretrained(tiny_llama), "Say which it is. " * 6

    tokenizer.chat_template = TEMPLATE

    def log_probability(question, label, stops, opening=""):
        turns = [{"role": "user", "content": question}]
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        asked += opening
        start = len(tokenizer.encode(asked, add_special_tokens=False))
        ids = tokenizer.encode(asked + label, add_special_tokens=False)
        with torch.no_grad():
            rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        said = sum(rows[n - 1, ids[n]] for n in range(start, len(ids)))
        return float(said + rows[-1, list(stops)].logsumexp(0))

    with LLM(tiny_llama, kv="float32", prefill_chunk=16, chat_template=TEMPLATE, **EXACT) as llm:
        got = llm.classify(TEXTS, labels=LABELS, prompt=before)
        stops = llm.info.stop_ids
        want = [[log_probability(before + t, label, stops) for label in LABELS] for t in TEXTS]
        assert_close(scores(got), np.array(want))
        assert llm.stats().cached_tokens > llm.stats().prompt_tokens / 3
        usual = f"Which of these is the message about: {', '.join(LABELS)}? Answer with just that."
        ends = {*stops, *(tokenizer.encode(f"a{end}")[-1] for end in ('"', '".', '",'))}
        questions = [f"{usual}\n\nMessage: {text}" for text in (TEXTS[1], "N/A", "")]
        opening = 'The message is about "'
        rows = torch.tensor(
            [[log_probability(q, x, ends, opening) for x in LABELS] for q in questions]
        )
        asked, empty = rows[0], rows[1:].mean(dim=0)
        want = asked - (0.98 * empty.softmax(0) + 0.02 / 3).log()
        assert_close(llm.classify(TEXTS[1], labels=LABELS)[0].logits, want.numpy())
        with pytest.raises(QilnError, match="truncate"):
            llm.classify(LONG * 50, labels=LABELS)
        assert llm.classify(LONG * 50, labels=LABELS, truncate=True)[0].label in LABELS


def test_the_labels_of_a_text_read_its_prompt_once(tiny_llama):
    with LLM(tiny_llama, **EXACT) as llm:
        llm.classify("a", labels=LABELS, prompt="cat " * 16)
        stats, page = llm.stats(), llm.limits.page_size
    assert stats.prompt_tokens <= 256 and stats.cached_tokens >= 2 * page  # all fit in one step


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("entailer", {"labels": "cat"}, "a list of texts"),
        ("entailer", {"labels": ["a", "b", "a"]}, "'a' is given twice"),
        ("entailer", {"labels": LABELS, "hypothesis_template": "cats"}, "one {} for the label"),
        ("entailer", {"multi_label": True}, "needs labels"),
        ("encoder", {"labels": ["cat"]}, "two or more labels"),
        ("encoder", {}, "name the labels"),
        ("teams", {"labels": LABELS}, "labels of its own"),
        ("tagger", {"labels": LABELS}, "use tag"),
    ],
)
def test_refusals(request, model, settings, message):
    with LLM(request.getfixturevalue(model), **EXACT) as llm, pytest.raises(QilnError) as refusal:
        llm.classify(TEXTS, **settings)
    assert message in str(refusal.value)


def test_a_table_gets_labels_and_carries_on(qiln, entailer):
    write_csv("in.csv", [(text, "007") for text in (*TEXTS, LONG)], ["Body", "label"])
    command = ["classify", entailer, "--prompts-file=in.csv", "--prompt-template={body}"]
    command += ["--weights=exact", '--labels=cat, "a, b"']
    status, _, err = qiln(*command, "--output=out.xlsx")
    assert status == 2 and "row 6: the input has" in err
    status, _, err = qiln(*command, "--output=out.xlsx", "--truncate")
    assert status == 0 and "after the 4 results" in err
    got = pd.read_excel("out.xlsx", dtype={"label": str})
    want = pipeline_probs(entailer, [*TEXTS, LONG], ["cat", "a, b"], 66)
    assert list(got) == ["Body", "label", "result_label", "confidence", "error"]
    assert list(got.result_label) == [["cat", "a, b"][n] for n in want.argmax(axis=1)]
    assert_close(got.confidence.to_numpy(), want.max(axis=1))
    assert "not a result of these" in qiln(*command, "--labels=c", "--output=out.xlsx")[2]
    first = json_lines(qiln(*command, "--scores")[1])[0]
    assert list(first["scores"].values()) == pytest.approx(want[0], abs=1e-4)


def test_a_label_that_is_a_number_stays_one_in_csv(qiln, encoder):
    write_csv("in.csv", [("-1",), ("=a",)], ["prompt"])
    flags = "--labels=-1,=a", "--weights=exact", "--output=out.csv"
    assert qiln("classify", encoder, "--prompts-file=in.csv", *flags)[0] == 0
    assert list(pd.read_csv("out.csv", dtype=str).label) == ["-1", "'=a"]


@pytest.mark.slow
def test_bart_large_mnli():
    model, labels = "facebook/bart-large-mnli", ["travel", "cooking", "dancing"]
    texts = ["One day I will see the world.", "Simmer the onions for ten minutes."]
    with LLM(model, weights="exact", kv="float32") as llm:
        got = llm.classify(texts, labels=labels)
    assert [each.label for each in got] == labels[:2]
    assert np.abs(probs(got) - pipeline_probs(model, texts, labels)).max() < 1e-3
