"""Qiln compiles a Hugging Face language model once, and then runs it fast."""
