"""Token labels, against transformers' pipeline."""

import pytest

from qiln import LLM, QilnError
from qiln.llm.tag import AGGREGATIONS
from tests.labels.conftest import json_lines, tiny_tagger, write_csv
from tests.support.encoders import TEXTS
from tests.support.qaic import stand_in_sdk

LONG = "Anna 😀 went to the old town, and Bob ran far off: 12 cats sat! " * 5


def reference(model, longest=None):
    from transformers import pipeline

    tag = pipeline("token-classification", str(model), device="cpu")
    tag.tokenizer.model_max_length = longest or tag.tokenizer.model_max_length
    return lambda text, how, stride: tag(text, aggregation_strategy=how, stride=stride)


def assert_same(got, want, text, tolerance=1e-4):
    places = [(each["entity_group"], each["start"], each["end"]) for each in want]
    assert [(each.label, each.start, each.end) for each in got] == places
    assert [each.text for each in got] == [text[start:end] for _, start, end in places]
    assert [x.score for x in got] == pytest.approx([x["score"] for x in want], abs=tolerance)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_entities_are_the_pipelines(tagger, aggregation):
    oracle, texts = reference(tagger, 66), [*TEXTS, "", LONG]
    with LLM(tagger, weights="exact", threads=1) as llm:
        got = llm.tag(texts, aggregation=aggregation, stride=9)
    assert got[-1][-1].end > len(LONG) / 2 and len({each.label for each in got[-1]}) > 1
    for text, entities in zip(texts, got, strict=True):
        assert_same(entities, oracle(text, aggregation, 9) if text else [], text)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("roberta", "cpu"),
        ("distilbert", "onnxruntime"),
        ("modernbert", "cpu"),
        ("deberta-v2", "cpu"),
    ],
)
def test_other_families_and_the_defaults(tmp_path, family, target):
    model = tiny_tagger(tmp_path, family)
    with LLM(model, target=target, weights="exact", threads=1, ctx_len=62) as llm:
        (got,) = llm.tag(LONG)
    assert got
    assert_same(got, reference(model, 62)(LONG, "first", 15), LONG)


def test_a_card_takes_token_ids_beyond_the_number_of_labels(tagger, tmp_path):
    with stand_in_sdk(tmp_path), LLM(tagger, target="qaic", weights="exact", ctx_len=66) as llm:
        (got,) = llm.tag(TEXTS[2])
    assert got
    assert_same(got, reference(tagger, 66)(TEXTS[2], "first", 16), TEXTS[2], tolerance=5e-3)


def test_an_adapter_with_its_own_classifier(tagger, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    torch.manual_seed(0)
    config = LoraConfig(task_type="TOKEN_CLS", target_modules=["query"], init_lora_weights=False)
    model = get_peft_model(AutoModelForTokenClassification.from_pretrained(tagger), config)
    torch.nn.init.normal_(model.classifier.modules_to_save["default"].weight)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    AutoTokenizer.from_pretrained(tagger).save_pretrained(tmp_path / "merged")
    with LLM(tagger, weights="exact", threads=1, adapters={"own": tmp_path / "adapter"}) as llm:
        got, base = llm.tag([TEXTS[2]] * 2, ["own", None])
    assert got != base
    assert_same(got, reference(tmp_path / "merged", 66)(TEXTS[2], "first", 16), TEXTS[2])


def test_refusals(tagger, encoder):
    with LLM(tagger, weights="exact", threads=1) as llm:
        for settings in ({"stride": 60}, {"aggregation": "mean"}, {"truncate": True}):
            with pytest.raises(QilnError, match=next(iter(settings))):
                llm.tag("a", **settings)
        with pytest.raises(QilnError, match="use tag"):
            llm.classify("a")
    with LLM(encoder, threads=1) as llm, pytest.raises(QilnError, match="cannot tag; use embed"):
        llm.tag("a")


def test_a_table_gets_a_column_of_entities(qiln, tagger):
    write_csv("in.csv", [(TEXTS[2], "x"), (LONG.strip(), "y")])
    flags = "--prompts-file=in.csv", "--prompt-template={Body}", "--weights=exact"
    status, out, _ = qiln("tag", tagger, *flags, "--aggregation=simple")
    with LLM(tagger, weights="exact", threads=1) as llm:
        want = llm.tag([TEXTS[2], LONG.strip()], aggregation="simple")
    assert status == 0
    assert [row["entities"] for row in json_lines(out)] == [list(map(vars, x)) for x in want]
    assert qiln("tag", tagger, *flags, "--output=out.parquet")[0] == 0


@pytest.mark.slow
def test_bert_base_ner():
    model = "dslim/bert-base-NER"
    short = "Wolfgang Müller of Siemens AG flew from Düsseldorf to São Paulo for the World Cup."
    long = " ".join(f"{short} On day {n}, Angela Merkel met the UN in New York." for n in range(20))
    oracle = reference(model)
    with LLM(model, weights="exact") as llm:
        for aggregation in AGGREGATIONS:
            (got,) = llm.tag(short, aggregation=aggregation)
            assert_same(got, oracle(short, aggregation, 127), short)
        assert len(llm.tokenize(long)) > llm.ctx_len
        assert_same(llm.tag(long)[0], want := oracle(long, "first", 127), long)
    with LLM(model) as llm:
        assert_same(llm.tag(long)[0], want, long, tolerance=0.05)
