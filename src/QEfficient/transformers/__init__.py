"""Wrappers for transformers models."""
