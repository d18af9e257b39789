"""The reference: transformers, with PEFT unmerged, in float32."""

import functools
import warnings
from pathlib import Path

import numpy as np

TOLERANCE = 1e-3  # of the largest absolute logit, once each row's mean is subtracted


def reference_model(folder, adapter=None):
    """The model of a folder or hub id. It is shared between calls: do not change it."""
    adapter = adapter and str(adapter)
    return _load(str(folder), adapter, _file_versions(folder), _file_versions(adapter))


def _file_versions(folder):
    if folder is None or not Path(folder).is_dir():
        return ()
    return tuple(sorted((file.name, file.stat().st_ctime_ns) for file in Path(folder).iterdir()))


def auto_class(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    is_multimodal = "text_config" in AutoConfig.from_pretrained(folder).sub_configs
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


@functools.lru_cache(maxsize=3)
def _load(folder, adapter, *_versions):
    import torch
    from transformers.utils import logging

    logging.disable_progress_bar()
    # Only eager attention applies every setting, such as the soft cap.
    model = auto_class(folder).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    if adapter is not None:
        from peft import PeftModel

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # remarks on tied and transposed weights
            model = PeftModel.from_pretrained(model, adapter)
    return model.eval()


def model_logits(model, ids):
    """Float32 [tokens, vocab] from a transformers model."""
    import torch

    with torch.no_grad():
        batch = torch.tensor([[int(token) for token in ids]])
        output = model(input_ids=batch, attention_mask=torch.ones_like(batch), use_cache=False)
    return output.logits[0].float().numpy()


def reference_logits(folder, ids, adapter=None):
    return model_logits(reference_model(folder, adapter), ids)


def reference_greedy(folder, ids, n, adapter=None):
    """The next `n` greedy tokens. A stop token does not end them."""
    model, tokens = reference_model(folder, adapter), list(ids)
    for _ in range(n):
        tokens.append(int(model_logits(model, tokens)[-1].argmax()))
    return tokens[len(ids) :]


def logit_error(got, want):
    """The largest difference, as a share of the largest logit; each row's mean is subtracted."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape, f"logits of shape {got.shape}, expected {want.shape}"
    got, want = got - got.mean(-1, keepdims=True), want - want.mean(-1, keepdims=True)
    return float(np.abs(got - want).max() / np.abs(want).max())


def assert_logits_match(got, want):
    error = logit_error(got, want)
    assert error <= TOLERANCE, f"logits differ by {error:.2e} of the largest"


def assert_logits_differ(one, other):
    """For proving that a feature matters: a comparison could not pass with it left out."""
    error = logit_error(one, other)
    assert error > 10 * TOLERANCE, f"logits differ by only {error:.2e} of the largest"


def mean_kl(want, got):
    """KL(want || got) in nats, averaged over rows of logits."""
    assert np.shape(want) == np.shape(got)
    log_want, log_got = _log_softmax(want), _log_softmax(got)
    return float((np.exp(log_want) * (log_want - log_got)).sum(-1).mean())


def _log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
