"""Tiny wav2vec2, Parakeet and Qwen3-ASR checkpoints, and what transformers makes of a sound."""

import json
import string
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.audio import RATE, bursts
from tests.support.checkpoints import randomised

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDL'"]
PIECES = ["<unk>", *(f"\u2581{c}" for c in "abcdef"), *"ghijkl.", "\u2581", "<pad>"]
CHAT = ["<|im_start|>", "<|im_end|>", "<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"]
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 40}


def sound(seconds, seed=0):
    noise = np.random.default_rng(seed).normal(0.01, 0.01, int(seconds * RATE))
    return bursts(seconds, seed) + noise.astype(np.float32)


@dataclass
class Checkpoint:
    folder: Path
    model: Any
    processor: Any

    def inputs(self, samples):
        extractor = self.processor.feature_extractor
        return extractor(samples, sampling_rate=RATE, return_tensors="pt")

    def scores(self, samples, model=None):
        """CTC's, for each frame."""
        import torch

        inputs = self.inputs(samples)
        with torch.no_grad():
            logits = (model or self.model)(**inputs).logits[0].numpy()
        if "input_features" not in inputs:
            return logits
        return logits[: -(-int(inputs["attention_mask"].sum()) // 8)]

    def adapted(self, folder, **lora):
        """Saves a random adapter, and returns PEFT's model."""
        import copy

        import torch
        from peft import LoraConfig, get_peft_model

        settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **lora}
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = get_peft_model(copy.deepcopy(self.model), LoraConfig(**settings))
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data += 0.1 * torch.randn(weight.shape)
            model.save_pretrained(folder, save_embedding_layers=False)
        return model.eval()


def _saved(folder, model, processor, tune=None):
    import torch

    randomised(model)
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d) and module.weight.is_leaf:
            module.weight.data.normal_(0, 1.4 / module.weight[0].numel() ** 0.5)
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.3), module.running_var.uniform_(0.5, 2)
    if tune:
        tune()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Checkpoint(Path(folder), model, processor)


def _even_out(model, head, processor):
    """So that every token, the blank and the space among them, is sometimes the likeliest."""
    scores = Checkpoint(Path(), model, processor).scores(sound(3))
    head.bias.data -= head.bias.new_tensor(scores.mean(0))


def tiny_wav2vec2(folder, **config):
    import transformers as t

    settings = {**SIZES, "vocab_size": len(LETTERS), "conv_dim": (8, 24, 24, 8, 8, 8, 12)}
    settings |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4, **config}
    Path(folder).mkdir(exist_ok=True)
    (vocabulary := Path(folder) / "vocab.json").write_text(
        json.dumps({letter: n for n, letter in enumerate(LETTERS)})
    )
    tokenizer = t.Wav2Vec2CTCTokenizer(vocabulary)
    processor = t.Wav2Vec2Processor(t.Wav2Vec2FeatureExtractor(), tokenizer)
    model = t.Wav2Vec2ForCTC(t.Wav2Vec2Config(**settings))
    return _saved(folder, model, processor, lambda: _even_out(model, model.lm_head, processor))


def tiny_parakeet(folder, kind="ctc", **encoder):
    import transformers as t
    from tokenizers import Tokenizer, decoders, models

    encoder = {**SIZES, "num_mel_bins": 16, "subsampling_conv_channels": 6, **encoder}
    pieces = PIECES if kind == "ctc" else [*PIECES, "<blank>"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.Metaspace()
    tokenizer = t.ParakeetTokenizer(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")
    settings = {"vocab_size": len(pieces), "pad_token_id": PIECES.index("<pad>")}
    if kind == "ctc":
        model = t.ParakeetForCTC(t.ParakeetCTCConfig(encoder_config=encoder, **settings))
    else:
        tokenizer.add_tokens(["<blank>"], special_tokens=True)
        settings |= {"blank_token_id": len(PIECES), "decoder_hidden_size": 20}
        settings["max_symbols_per_step"] = 3
        model = t.ParakeetForTDT(t.ParakeetTDTConfig(encoder_config=encoder, **settings))
        model.generation_config.decoder_start_token_id = len(PIECES)
        model.generation_config.suppress_tokens = list(range(len(pieces), len(pieces) + 5))

    def blank():
        """So that every token and duration occurs, and the tokens so far matter."""
        model.decoder.embedding.weight.data *= 8
        model.decoder.decoder_projector.weight.data *= 2
        inputs = Checkpoint(Path(), model, processor).inputs(sound(3))
        tokens = inputs["attention_mask"].long().new_tensor([range(len(pieces))])
        model.joint.head.bias.data -= model(**inputs, decoder_input_ids=tokens).logits.mean(
            (0, 1, 2)
        )
        model.joint.head.bias.data[len(PIECES)] += 0.8

    processor = t.ParakeetProcessor(t.ParakeetFeatureExtractor(feature_size=16), tokenizer)
    tune = blank if kind == "tdt" else lambda: _even_out(model, model.ctc_head, processor)
    return _saved(folder, model, processor, tune)


def tiny_qwen3_asr(folder):
    import transformers as t
    from tokenizers import Tokenizer, decoders, models

    pieces = [*string.ascii_letters, " ", "\n", *CHAT, "<asr_text>"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(CHAT), backend.add_tokens(["<asr_text>"])
    roles = dict(zip(("audio_bos_token", "audio_token", "audio_eos_token"), CHAT[2:], strict=True))
    tokenizer = t.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=CHAT[1], extra_special_tokens=roles
    )
    audio = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "output_dim": 24}
    audio |= {"encoder_ffn_dim": 24, "downsample_hidden_size": 9, "num_mel_bins": 20}
    end = pieces.index(CHAT[1])
    config = t.Qwen3ASRConfig(
        audio_config={**audio, "n_window_infer": 200, "model_type": "qwen3_asr_encoder"},
        text_config={**SIZES, "vocab_size": len(pieces), "num_key_value_heads": 1, "head_dim": 8}
        | {"max_position_embeddings": 2048, "model_type": "qwen3"},
        audio_token_id=pieces.index(CHAT[3]),
        pad_token_id=end,
        eos_token_id=end,
        tie_word_embeddings=False,
    )
    processor = t.Qwen3ASRProcessor(t.Qwen3ASRFeatureExtractor(feature_size=20), tokenizer)
    return _saved(folder, t.Qwen3ASRForConditionalGeneration(config), processor)
