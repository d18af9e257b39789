"""Fitting classifiers' heads and LoRA adapters. Only `lora` imports torch."""
