"""Upstream's fine-tuning, on the code of `qiln train`."""
