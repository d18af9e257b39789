"""`QEFFAutoModelForSpeechSeq2Seq`, called as upstream's example calls it."""

import shutil

import numpy as np
import pytest
import torch

from QEfficient import QEFFAutoModelForCausalLM, QEFFAutoModelForSpeechSeq2Seq, QEFFCommonLoader
from tests.support.checkpoints import BOS
from tests.support.encoder_decoders import features, reference, reference_logits
from tests.support.files import edit_json

INPUTS = {"input_features": torch.tensor(np.stack([features(0), features(1)]))}


def greedy(folder, given, count):
    tokens = [BOS]
    for _ in range(count):
        tokens.append(int(reference_logits(folder, given, tokens)[-1].argmax()))
    return tokens


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_rows_start_with_the_start_token_and_end_in_eos(whisper, target, tmp_path, capsys):
    first, second = (greedy(whisper, features(seed), 6) for seed in (0, 1))
    eos = next(token for token in first[1:] if token not in second)
    folder = shutil.copytree(whisper, tmp_path / "whisper")
    edit_json(folder / "generation_config.json", eos_token_id=eos, suppress_tokens=second[1:])
    model = QEFFCommonLoader.from_pretrained(folder, eos_token_id=eos)
    model.compile(num_cores=1, batch_size=2, mxint8_kv_cache=True, target=target)
    assert "no effect on a speech model: mxint8_kv_cache" in capsys.readouterr().err
    info = model.generate(inputs=INPUTS, generation_len=6)
    end = first.index(eos)
    assert info.generated_ids.tolist() == [first[:end] + [eos] * (7 - end), second]
    assert model.onnx_path.with_suffix(".encoder.onnx").exists()


def test_refusals(whisper, t5, tiny_llama):
    model = QEFFAutoModelForSpeechSeq2Seq(reference(whisper))
    with pytest.raises(TypeError, match="compile"):
        model.generate(INPUTS, 4)
    with pytest.raises(ValueError, match="encoder_ctx_len is 150"):
        model.compile(encoder_ctx_len=100)
    model.compile(num_cores=1)
    with pytest.raises(RuntimeError, match=r"\[batch, 10, 300\]"):
        model.generate({"input_features": INPUTS["input_features"][..., :100]}, 4)
    for folder in (t5, tiny_llama):
        with pytest.raises(TypeError, match="no encoder-decoder for speech"):
            QEFFAutoModelForSpeechSeq2Seq.from_pretrained(folder)
    with pytest.raises(TypeError, match="use QEFFAutoModelForSpeechSeq2Seq"):
        QEFFAutoModelForCausalLM.from_pretrained(whisper)
