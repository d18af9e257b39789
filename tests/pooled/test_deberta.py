"""DeBERTa's distances, against transformers."""

from itertools import pairwise

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, DebertaV2Tokenizer
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from qiln import LLM
from qiln.errors import UnsupportedError
from qiln.models import translate
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.encoders import PAIRS, assert_close, reference_scores, scores, tiny_pooled
from tests.support.oracle import mean_kl
from tests.support.qaic import stand_in_sdk
from tests.support.sentencepiece import train_sentencepiece


def classifier(folder, **config):
    return tiny_pooled(folder, "deberta-v2", "ForSequenceClassification", num_labels=3, **config)


@pytest.mark.parametrize(
    "config",
    [
        {"share_att_key": False, "position_biased_input": True, "type_vocab_size": 2},
        {"pos_att_type": ["p2c"], "position_buckets": -1, "norm_rel_ebd": "none"},
        {"pos_att_type": ["c2p"], "share_att_key": False, "pooler_hidden_act": "tanh"},
        {"relative_attention": False, "norm_rel_ebd": "none"},
    ],
)
def test_its_variants_match(config, tmp_path):
    with LLM(classifier(tmp_path, **config), weights="exact") as llm:
        assert_close(scores(llm.classify(PAIRS)), reference_scores(tmp_path, PAIRS))


def test_the_published_buckets():
    config = {"model_type": "deberta-v2", "relative_attention": True, "position_buckets": 256}
    relative = translate(config).spec.layers[0].attention.relative
    distances = torch.arange(-2000, 2001)
    want = (make_log_bucket_position(distances, 256, 512).long() + 256).clamp(0, 511)
    nearest = distances.clamp(-relative.reach, relative.reach) + relative.reach
    assert torch.tensor(relative.buckets)[nearest].tolist() == want.tolist()
    with pytest.raises(UnsupportedError, match="conv_kernel_size"):
        translate({**config, "conv_kernel_size": 3})


@pytest.mark.parametrize("target", ["cpu", "onnxruntime", "torch", "qaic"])
def test_an_adapter_changes_the_distances_too(target, tmp_path):
    folder, adapter = classifier(tmp_path / "base"), tmp_path / "adapter"
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["query_proj", "key_proj"], init_lora_weights=False)
    base = AutoModelForSequenceClassification.from_pretrained(folder)
    get_peft_model(base, lora).save_pretrained(adapter)
    plain, adapted = (reference_scores(folder, PAIRS, each) for each in (None, adapter))
    assert abs(plain - adapted).min() > 1e-3
    options = {"target": target, "weights": "exact", "max_batch": 3, "adapters": {"a": adapter}}
    with stand_in_sdk(tmp_path / "sdk"), LLM(folder, **options) as llm:
        got = scores(llm.classify(PAIRS * 2, adapters=["a", None] * 2 + [None, "a"] * 2))
    assert_close(got[[0, 5, 2, 7]], adapted)
    assert_close(got[[4, 1, 6, 3]], plain)


@pytest.mark.parametrize(("weights", "chosen"), [(None, "exact"), ("q8", "q8")])
def test_scores_are_the_same_in_any_company(tmp_path, weights, chosen):
    with LLM(classifier(tmp_path), weights=weights) as llm:
        assert llm.options.weights == chosen
        together = scores(llm.classify(PAIRS))
        assert (together == scores([llm.classify([pair])[0] for pair in PAIRS])).all()
    assert mean_kl(reference_scores(tmp_path, PAIRS), together) < 0.002


def test_a_checkpoint_with_only_a_sentencepiece_model(tmp_path):
    pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]"}
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "unk_piece": "[UNK]"}
    _, lines = train_sentencepiece(tmp_path, **pieces, **ids, byte_fallback=False)
    (tmp_path / "tokenizer.model").rename(tmp_path / "spm.model")
    ours, theirs = load_tokenizer(tmp_path).backend, DebertaV2Tokenizer.from_pretrained(tmp_path)
    for pair in pairwise([*lines[:30], "Two  spaces,\na line and \ufb01 \u2603 "]):
        got, want = ours.encode(*pair), theirs(*pair)
        assert (got.ids, got.type_ids) == (want["input_ids"], want["token_type_ids"])
