"""Tiny random checkpoints of every family, saved by transformers itself."""

import copy
import json
from pathlib import Path

VOCAB = 300  # 256 bytes, 41 merged pairs, then the three special tokens
BOS, EOS, PAD = 297, 298, 299
CONTEXT = 256

CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
_PLAIN = {**_SIZES, "intermediate_size": 96}
_GROUPED = {**_PLAIN, "num_key_value_heads": 2}
_GPT = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}
_GEMMA2 = {**_GROUPED, "head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 8}

# A family that is not listed gets the grouped-query sizes, under their usual names.
TINY_CONFIGS = {
    "codegen": {**_GPT, "n_head": 8, "n_embd": 128, "n_inner": 96, "rotary_dim": 8},
    "falcon": _SIZES,
    "gemma": {**_GROUPED, "head_dim": 32},
    "gemma2": {**_GEMMA2, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0},
    "gemma3_text": {**_GEMMA2, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": _GPT,
    "gpt_bigcode": _GPT,
    "gpt_neox": _PLAIN,
    "gptj": {**_GPT, "rotary_dim": 8},
    "granite": {
        **_GROUPED,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
        "logits_scaling": 1.5,
    },
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "mpt": {"d_model": 64, "n_layers": 2, "n_heads": 4, "max_seq_len": CONTEXT},
    "opt": {**_SIZES, "ffn_dim": 96},
    "phi3": {**_GROUPED, "original_max_position_embeddings": CONTEXT},
    "qwen3": {**_GROUPED, "head_dim": 32},
    "qwen3_moe": {
        **_GROUPED,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
    },
}


def tiny_config(family="llama", **config):
    """The transformers config of a tiny model; `config` overrides its settings."""
    from transformers import AutoConfig

    ids = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    if config.get("vocab_size", VOCAB) < VOCAB:
        ids = dict.fromkeys(ids)
    settings = {**TINY_CONFIGS.get(family, _GROUPED), **ids, **config}
    return AutoConfig.for_model(family, **copy.deepcopy(settings))


def tiny_model(family="llama", *, seed=0, **config):
    """A float32 transformers model, with weights large enough that attention is not flat."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(
        tiny_config(family, **config), attn_implementation="eager"
    )
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                noise = torch.randn(weight.shape, generator=generator)
                weight.copy_(_enlarged(module, name, weight, noise))
    return model.eval()


def _enlarged(module, name, weight, noise):
    kind = type(module).__name__
    if name == "bias":
        return 0.1 * noise
    if weight.ndim == 1:
        # A norm's gain, which starts at 0 where 1 is added to it. Without the mixed signs, a model
        # with a tied head would do nothing but repeat its last token.
        return noise.sign() * (0.8 + 0.25 * noise.abs()) + (weight - 1)
    if "Embedding" in kind:
        return 0.2 * noise
    inputs = weight.shape[0] if kind == "Conv1D" else weight.shape[-1]
    return 1.4 * noise / inputs**0.5


def tiny_checkpoint(folder, family="llama", *, seed=0, dtype="float32", tokenizer=True, **config):
    """Saves a tiny model in `folder`, and returns that folder."""
    import torch
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder = Path(folder)
    tiny_model(family, seed=seed, **config).to(getattr(torch, dtype)).save_pretrained(folder)
    if tokenizer:
        save_tiny_tokenizer(folder)
    return folder


def save_tiny_tokenizer(folder):
    """A byte-level tokenizer that adds BOS, with a chat template that also writes BOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    merges = [(first, second) for first in "\u0120taeino" for second in "aehnrs"][: BOS - 256]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges))
    backend.add_special_tokens(["<s>", "</s>", "<pad>"])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.save(str(Path(folder) / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "chat_template": CHAT_TEMPLATE,
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings))
