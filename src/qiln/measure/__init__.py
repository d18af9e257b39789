"""Measures a model's speed and accuracy on this machine, for `qiln bench` and `qiln check`."""

# The usual sizes are here so that `--help` can show them without loading the engine.
PROMPT_TOKENS, NEW_TOKENS, SEQUENCES = 512, 64, 8
SCORED_WINDOW = 768
