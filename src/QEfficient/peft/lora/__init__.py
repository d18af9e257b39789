"""Several adapters in one batch."""

from QEfficient.peft.lora.auto import QEffAutoLoraModelForCausalLM

__all__ = ["QEffAutoLoraModelForCausalLM"]
