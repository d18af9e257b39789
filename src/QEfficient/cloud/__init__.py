"""The commands: `python -m QEfficient.cloud.infer`, `export`, `compile`, `execute`, `finetune`."""
