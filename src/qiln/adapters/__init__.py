"""Reading PEFT's LoRA adapters, and fitting them to a model."""
