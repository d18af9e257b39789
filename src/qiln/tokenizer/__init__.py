"""Tokenizers, their index, and decoding tokens as they arrive."""
