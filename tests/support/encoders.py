"""Tiny embedders and classifiers, and what transformers says of them."""

import json
import string
from pathlib import Path

import numpy as np

from tests.support.checkpoints import randomised

TEXTS = ["a", "The cat sat on a mat.", "Über 12 dogs ran to the old town, far off!", "to be or not"]
PAIRS = [(TEXTS[3], text) for text in TEXTS]
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
_LETTERS = string.ascii_letters + string.digits
PIECES = [*SPECIAL, *_LETTERS, *".,!:", *(f"##{c}" for c in _LETTERS), "the", "cat", "to"]
_IDS = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
_DECODER = {"num_key_value_heads": 2, "head_dim": 8}
_OWN = {
    "distilbert": {"hidden_dim": 48},
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": "p2c|c2p",
        "share_att_key": True,
        "position_buckets": 8,
        "max_relative_positions": 20,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
    },
    "roberta": {"type_vocab_size": 1},
    "modernbert": {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    "qwen3": _DECODER,
    "llama": _DECODER,
    "gemma3_text": {
        **_DECODER,
        "use_bidirectional_attention": True,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 8,
    },
}


def tiny_pooled(folder, family="bert", task="", *, seed=0, **config):
    """Saves transformers' `AutoModel<task>` with a word piece tokenizer, and returns the folder."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "max_position_embeddings": 66, "vocab_size": len(PIECES)}
    settings = {**sizes, **_IDS, **_OWN.get(family, {}), **config}
    model = getattr(transformers, f"AutoModel{task}").from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    randomised(model, seed).save_pretrained(folder)
    tokenizer = transformers.BertTokenizer({piece: n for n, piece in enumerate(PIECES)})
    names = ["input_ids", "attention_mask"]
    if getattr(model.config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        model_input_names=names,
        **tokenizer.special_tokens_map,
    ).save_pretrained(folder)
    return Path(folder)


def sentence_folder(folder, base, mode="mean", *later, include_prompt=True, **settings):
    """Has sentence-transformers save `base` with these further modules. Returns its model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    modules = [Transformer(str(base)), Pooling(32, mode, include_prompt=include_prompt), *later]
    SentenceTransformer(modules=modules, device="cpu", **settings).save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder), device="cpu")


def tokenised(folder, texts):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")


def reference_scores(folder, texts, adapter=None, **config):
    """One text at a time, so that padding has no part in it."""
    import torch
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(folder, **config)
    if adapter is not None:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return np.concatenate([model.eval()(**tokenised(folder, [t])).logits for t in texts])


def scores(results):
    return np.stack([each.logits for each in results])


def assert_close(got, want):
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= 1e-4 * np.abs(want).max()


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
