"""Continuous batching over a Runner. Knows no target and no model family."""
