"""Sets a transformers tokenizer up for padded batches."""

from typing import Any


def padding_check_and_fix(tokenizer: Any) -> None:
    """Pads on the right; with EOS, if the tokenizer has no pad token."""
    if not hasattr(tokenizer, "pad_token_id"):  # Qiln's own tokenizer, which never pads
        return
    tokenizer.padding_side = "right"
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = tokenizer.eos_token_id
