"""Trains a small real SentencePiece model, on the help text that Python carries."""

import io
from pydoc_data.topics import topics

import sentencepiece

AS_IS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def train_sentencepiece(folder, **settings):
    """Saves tokenizer.model. Returns the library's own processor, and some lines to try."""
    lines = [" ".join(line.split()) for line in topics["assignment"].splitlines() if line.strip()]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **{"vocab_size": 700, "byte_fallback": True, **settings},
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), lines
