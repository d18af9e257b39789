"""Finding a model, and reading its weights, tokenizer, chat template and adapters."""
