"""Models with LoRA adapters."""

from QEfficient.peft.auto import QEffAutoPeftModelForCausalLM

__all__ = ["QEffAutoPeftModelForCausalLM"]
