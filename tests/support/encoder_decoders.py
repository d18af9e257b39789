"""Tiny encoder-decoders, and transformers' answers for them."""

import functools
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

from qiln.info import ENCODER
from qiln.prompt import Source
from tests.support.checkpoints import BOS, EOS, PAD, VOCAB, randomised, save_tiny_tokenizer

MELS, FRAMES = 10, 300  # 150 rows are more than one range of keys, and end within a page
ALIGNMENT_HEADS = [(0, 3), (1, 0), (1, 2)]

_IDS = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
# The halves differ in every size that can, so that mixing them up shows.
_HALVES = {
    "d_model": 64,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 96,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 80,
}
_CONFIGS = {
    "bart": {**_HALVES, "max_position_embeddings": 64, "decoder_start_token_id": EOS},
    "t5": {
        "d_model": 64,
        "d_kv": 12,
        "d_ff": 80,
        "num_heads": 4,
        "num_layers": 1,
        "num_decoder_layers": 2,
        "decoder_start_token_id": PAD,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 12,
    },
    "whisper": {
        **_HALVES,
        "num_mel_bins": MELS,
        "max_source_positions": FRAMES // 2,
        "max_target_positions": 96,
        "decoder_start_token_id": BOS,
        "begin_suppress_tokens": None,
    },
}


def tiny_encoder_decoder(folder, family, task="ForConditionalGeneration", **settings):
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(family, **{**_IDS, **_CONFIGS[family], **settings})
    model = randomised(getattr(transformers, family.capitalize() + task)(config))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.copy_(torch.linspace(-1, 1, VOCAB))
    if family == "whisper":
        model.generation_config.alignment_heads = ALIGNMENT_HEADS
        model.generation_config._from_model_config = False
    model.save_pretrained(folder)
    save_tiny_tokenizer(folder)
    return Path(folder)


@functools.cache
def reference(folder, adapter=None):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")
    if adapter is not None:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model.eval()


def tiny_adapter(base, folder, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=4, init_lora_weights=False, **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        get_peft_model(reference.__wrapped__(base), config).save_pretrained(folder)
    return Path(folder)


def features(seed=0):
    """[mels, frames]"""
    return np.random.default_rng(seed).normal(0, 1, (MELS, FRAMES)).astype(np.float32)


def source_of(given, runs=None):
    """Of features, or of token ids. `runs` gets an entry each time that the encoder runs."""
    if not isinstance(given, np.ndarray):
        return Source.of_text(given)

    def inputs():
        if runs is not None:
            runs.append(given)
        return {"rows": given.T.reshape(given.shape[1] // 2, -1).copy()}

    return Source(ENCODER, given.shape[1] // 2, str(hash(given.tobytes())), inputs)


def reference_output(folder, given, tokens, adapter=None):
    name = "input_features" if isinstance(given, np.ndarray) else "input_ids"
    inputs = {name: torch.tensor(given)[None], "decoder_input_ids": torch.tensor([tokens])}
    with torch.no_grad():
        return reference(folder, adapter)(**inputs, output_attentions=True, use_cache=False)


def reference_logits(folder, given, tokens, adapter=None):
    return reference_output(folder, given, tokens, adapter).logits[0].numpy()
