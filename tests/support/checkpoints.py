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
_UNTIED = {**_GROUPED, "tie_word_embeddings": False}  # for configs that have no default
_GPT = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}
_GEMMA2 = {**_GROUPED, "head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 8}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_QWEN3_5 = {
    **_GROUPED,
    "head_dim": 32,
    "layer_types": [_LINEAR, _FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 24,
}
_QWEN4 = {
    **_QWEN3_5,
    "hc_lowrank": 32,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {
    "shared_expert_intermediate_size": 32,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 90,
    "split_ngram_parts": 3,
}
_FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_LATENT = {
    **_PLAIN,
    "num_key_value_heads": 4,
    "kv_lora_rank": 48,
    "q_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8}
_DEEPSEEK = {
    **_LATENT,
    **_ROUTED,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "rope_parameters": {**_YARN, "rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 0.3},
}
_GRANITE = {
    **_GROUPED,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}

# Left to their defaults, tiny configs would lack most of what sets the newer families apart.
# A family that is not listed gets the grouped-query sizes, under their usual names.
TINY_CONFIGS = {
    "codegen": {**_GPT, "n_head": 8, "n_embd": 128, "n_inner": 96, "rotary_dim": 8},
    "deepseek_v2": {**_DEEPSEEK, "q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK,
    "falcon": _SIZES,
    "gemma": {**_GROUPED, "head_dim": 32},
    "gemma2": {**_GEMMA2, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0},
    "gemma3_text": {**_GEMMA2, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_text": {
        **_GROUPED,
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 8,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4_unified_text": {
        **_GROUPED,
        "layer_types": [_SLIDING, _FULL],
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 8,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "glm4_moe": {**_GROUPED, **_ROUTED},
    "glm4_moe_lite": {**_LATENT, **_ROUTED},
    "gpt2": _GPT,
    "gpt_bigcode": _GPT,
    "gpt_neox": _PLAIN,
    "gpt_oss": {
        **_GROUPED,
        "head_dim": 16,
        "sliding_window": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
    },
    "gptj": {**_GPT, "rotary_dim": 8},
    "granite": _GRANITE,
    "granite_swa": {**_GRANITE, "sliding_window": 8},
    "granitemoe": {**_GRANITE, "num_local_experts": 4},
    "granitemoe_swa": {**_GRANITE, "num_local_experts": 4, "sliding_window": 8},
    "granitemoehybrid": {
        **_GRANITE,
        "num_local_experts": 4,
        "shared_intermediate_size": 48,
        "layer_types": [_LINEAR, _FULL],
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "lfm2": {**_GROUPED, "layer_types": ["conv", _FULL], "block_multiple_of": 32},
    "lfm2_moe": {**_GROUPED, **_FEW_EXPERTS, "layer_types": ["conv", _FULL], "num_dense_layers": 1},
    "lfm3": {
        **_GROUPED,
        "num_hidden_layers": 3,
        "layer_types": ["conv", _SLIDING, _FULL],
        "head_dim": 32,
        "sliding_window": 8,
    },
    "mellum": {
        **_GROUPED,
        **_FEW_EXPERTS,
        "head_dim": 32,
        "layer_types": [_SLIDING, _FULL],
        "sliding_window": 8,
    },
    "minicpm3": {**_LATENT, "scale_emb": 3, "dim_model_base": 48},
    "minicpm5_moe": {**_GROUPED, **_ROUTED, "head_dim": 32},
    "ministral3": {
        **_GROUPED,
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 32.0,
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "mistral4": {
        **_DEEPSEEK,
        "rope_parameters": {**_DEEPSEEK["rope_parameters"], "llama_4_scaling_beta": 0.1},
    },
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "mpt": {"d_model": 64, "n_layers": 2, "n_heads": 4, "max_seq_len": CONTEXT},
    "muse_glimmer_text": {**_GROUPED, "head_dim": 32, "sliding_window": 8},
    "nemotron_h": {
        **_GROUPED,
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 32,
    },
    "olmo3": {**_GROUPED, "layer_types": [_SLIDING, _FULL], "sliding_window": 8},
    "opt": {**_SIZES, "ffn_dim": 96},
    "phi3": {**_GROUPED, "original_max_position_embeddings": CONTEXT},
    "qwen2_5_vl_text": {**_UNTIED, "rope_parameters": {"mrope_section": [2, 3, 3]}},
    "qwen3": {**_GROUPED, "head_dim": 32},
    "qwen3_5_moe_text": {**_QWEN3_5, **_FEW_EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": {**_GROUPED, **_FEW_EXPERTS},
    "qwen3_next": {**_QWEN3_5, **_FEW_EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3_vl_moe_text": {**_GROUPED, **_FEW_EXPERTS},
    "qwen3_vl_text": {**_UNTIED, "head_dim": 32},
    "qwen4_exp_text": {**_QWEN4, **_FEW_EXPERTS, **_NGRAMS, "output_gate_type": "sigmoid"},
    "qwen4_moe_text": {**_QWEN4, **_FEW_EXPERTS, **_NGRAMS},
    "qwen4_text": _QWEN4,
    "smollm3": {**_GROUPED, "no_rope_layer_interval": 2},
    "youtu": {**_LATENT, "pad_token_id": None},  # transformers blanks that row as it loads
}


def tiny_config(family="llama", **config):
    """The transformers config of a tiny model; `config` overrides its settings."""
    from transformers import AutoConfig

    ids = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    if config.get("vocab_size", VOCAB) < VOCAB:
        ids = dict.fromkeys(ids)
    settings = {**ids, **TINY_CONFIGS.get(family, _GROUPED), **config}
    return AutoConfig.for_model(family, **copy.deepcopy(settings))


def tiny_model(family="llama", *, seed=0, **config):
    """A float32 transformers model, with weights large enough that attention is not flat."""
    from transformers import AutoModelForCausalLM

    config = tiny_config(family, **config)
    return randomised(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), seed)


# The mean and spread of the tensors that need their own. A state must fade slowly, or a lost one
# would go unnoticed. The last three are buffers, which start out as ones or zeros.
_DRAWS = {
    "A_log": (-4, 0.7),
    "dt_bias": (0, 0.5),
    "D": (1, 0.5),
    "sinks": (2, 1),
    "gate_up_proj_bias": (0, 0.3),
    "down_proj_bias": (0, 0.3),
    "per_expert_scale": (1, 0.4),
    "layer_scalar": (0.8, 0.15),
    "expert_bias": (0, 0.3),
    "e_score_correction_bias": (0, 0.3),
}


def randomised(model, seed=0):
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for module in model.modules():
            buffers = [each for each in module.named_buffers(recurse=False) if each[0] in _DRAWS]
            for name, weight in (*module.named_parameters(recurse=False), *buffers):
                noise = torch.randn(weight.shape, generator=generator)
                weight.copy_(_enlarged(module, name, weight, noise))
    return model.eval()


def _enlarged(module, name, weight, noise):
    kind = type(module).__name__
    if name in _DRAWS:
        return _DRAWS[name][0] + _DRAWS[name][1] * noise
    if name == "bias":
        return 0.1 * noise
    if weight.ndim == 1:
        # A norm's gain, which starts at 0 where 1 is added to it. Without the mixed signs, a model
        # with a tied head would do nothing but repeat its last token.
        return noise.sign() * (0.8 + 0.25 * noise.abs()) + (weight - 1)
    if "Embedding" in kind:
        return 0.2 * noise
    inputs = weight.shape[-2 if kind in ("Conv1D", "GptOssExperts") else -1]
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


_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
_TOWERS = {
    "gemma4": {**_TOWER, "head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 4},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
    "lighton_ocr": {**_TOWER, "model_type": "pixtral", "head_dim": 8},
    "mistral3": {**_TOWER, "model_type": "pixtral", "head_dim": 8},
    "muse_glimmer": {**_TOWER, "pos_emb_height": 2, "pos_emb_width": 2, "patch_size": 2},
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), _QWEN_TOWER | {"out_hidden_size": 64}),
    **dict.fromkeys(
        ("qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
        _QWEN_TOWER | {"out_hidden_size": 64},
    ),
}


def tiny_multimodal(folder, wrapper, family=None, *, seed=0, tokenizer=True, **config):
    """Saves a tiny text model with an image tower. `config` overrides the text model's settings."""
    from transformers import AutoConfig, AutoModelForImageTextToText
    from transformers.utils import logging

    from qiln.models import WRAPPERS

    logging.disable_progress_bar()
    text = tiny_config(family or WRAPPERS[wrapper].text_family, **config)
    whole = AutoConfig.for_model(
        wrapper,
        text_config=text,
        vision_config=dict(_TOWERS.get(wrapper, _TOWER)),
        tie_word_embeddings=text.tie_word_embeddings,
        **({"out_hidden_size": 64, "projector_hidden_size": 16} if "muse" in wrapper else {}),
    )
    randomised(AutoModelForImageTextToText.from_config(whole), seed).save_pretrained(folder)
    if tokenizer:
        save_tiny_tokenizer(folder)
    return Path(folder)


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
